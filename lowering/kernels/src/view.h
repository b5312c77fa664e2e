// A stack of matrices that lies somewhere in a buffer, which is how kernels read through slices and transposes.
#pragma once

#include <array>
#include <utility>

#include "call.h"

namespace eaves {

class Stack {
 public:
  static constexpr Index kMaxRank = 16;

  explicit Stack(Call& call) : rank_(call.size(0, kMaxRank)) {
    for (Index axis = 0; axis < rank_; axis++) dims_[axis] = call.size(1), count_ = product({count_, dims_[axis]});
  }

  [[nodiscard]] Index count() const { return count_; }

 private:
  friend class View;
  Index rank_, count_ = 1;
  Index dims_[kMaxRank] = {};
};

class View {
 public:
  Index row_stride = 0, column_stride = 0;

  View() = default;

  // Checks that every element lies inside the buffer.
  View(Call& call, const Stack& stack, Index rows, Index columns, const Buffer& buffer)
      : stack_(&stack), offset_(call.size()) {
    Index last = offset_;
    const auto stride_of = [&](Index dim) {
      const Index stride = call.size();
      last += product({dim - 1, stride});
      return dim == 1 ? 0 : stride;
    };
    for (Index axis = 0; axis < stack.rank_; axis++) strides_[axis] = stride_of(stack.dims_[axis]);
    row_stride = stride_of(rows);
    column_stride = stride_of(columns);
    require(last < buffer.count, "a view reaches outside its buffer");
    if (columns == 1) column_stride = 1;
  }

  // Checks that it also holds each element of a whole result once, so that none is left as it was or written twice.
  static View of_result(Call& call, const Stack& stack, Index rows, Index columns) {
    const View view(call, stack, rows, columns, call.result());
    require(view.column_stride == 1, "the result's columns must be adjacent");
    if (call.is_partial()) return view;
    std::array<std::pair<Index, Index>, Stack::kMaxRank + 1> axes{{{view.row_stride, rows}}};
    for (Index axis = 0; axis < stack.rank_; axis++) axes[axis + 1] = {view.strides_[axis], stack.dims_[axis]};
    std::sort(axes.begin(), axes.end());
    Index covered = columns;
    for (const auto& [stride, dim] : axes) {
      if (dim <= 1) continue;
      require(stride == covered, "a view does not cover the result");
      covered *= dim;
    }
    require(covered == call.result().count, "a view does not cover the result");
    return view;
  }

  // Where a matrix of the stack starts.
  [[nodiscard]] Index start(Index number) const {
    Index start = offset_;
    for (Index axis = stack_->rank_ - 1; axis >= 0; number /= stack_->dims_[axis--]) {
      start += number % stack_->dims_[axis] * strides_[axis];
    }
    return start;
  }

 private:
  const Stack* stack_ = nullptr;
  Index offset_ = 0;
  Index strides_[Stack::kMaxRank] = {};
};

}  // namespace eaves
