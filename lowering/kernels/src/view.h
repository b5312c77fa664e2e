// A stack of matrices that lies somewhere in a buffer, which is how kernels read through slices and transposes.
#pragma once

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
      last += product({std::max<Index>(dim - 1, 0), stride});
      return stride;
    };
    for (Index axis = 0; axis < stack.rank_; axis++) strides_[axis] = stride_of(stack.dims_[axis]);
    row_stride = stride_of(rows);
    column_stride = stride_of(columns);
    require(rows > 0 && columns > 0 && last < buffer.count, "a view reaches outside its buffer");
    if (columns == 1) column_stride = 1;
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
