// What happens to a tile of results on its way from the cache to memory.
#pragma once

#include "call.h"
#include "simd.h"

namespace eaves {

// In the order of ACTIVATIONS and JOINS in tensor_ir/ops/kernels/epilogue.py.
enum class Activation { kNone, kClip, kGelu, kGeluTanh, kSilu, kHardSwish, kLeakyRelu, kSigmoid, kLast = kSigmoid };
enum class Join { kNone, kAddBefore, kAddAfter, kMulAfter, kLast = kMulAfter };

// Where the rows of a partial call lie: in runs, with the padding of each sequence of a batch between them.
struct Spacing {
  Index run = 0, gap = 0;

  static Spacing read(Call& call) {
    if (!call.is_partial()) return {};
    const Index run = call.size(1);
    return {run, call.size(run) - run};
  }

  [[nodiscard]] Index place(Index row) const { return gap == 0 ? row : row + row / run * gap; }
  // Of so many rows, with the padding between them.
  [[nodiscard]] Index extent(Index rows) const { return gap == 0 ? rows : rows + product({(rows - 1) / run, gap}); }

  // Calls `body(row, rows)` for each run of adjacent rows among these. `row` counts from the first.
  template <class Body>
  void each_run(Index first, Index count, const Body& body) const {
    for (Index row = 0, rows = 0; row < count; row += rows) {
      rows = gap == 0 ? count : std::min(count - row, run - (first + row) % run);
      body(row, rows);
    }
  }
};

// A matrix to store activation(x * scale + bias) in, joined with `other`, a matrix laid out like it.
struct Sink {
  float* data = nullptr;
  Index stride = 0;
  const float* scale = nullptr;
  const float* bias = nullptr;
  const float* other = nullptr;
  Join join = Join::kNone;
  Activation activation = Activation::kNone;
  float alpha = 0;
  float beta = 0;
  Spacing spacing;
  // The number of the row at `data`, where rows are spaced.
  Index first_row = 0;

  // The epilogue of a matrix of this size. Its `data` is left for the caller to set.
  static Sink read(Call& call, Index rows, Index columns);
  // The same for the call's result.
  static Sink result(Call& call, Index rows, Index columns, Spacing spacing = {});

  [[nodiscard]] Sink at(Index row, Index column) const {
    Sink moved = *this;
    moved.first_row += row;
    const Index distance = (spacing.place(moved.first_row) - spacing.place(first_row)) * stride + column;
    moved.data += distance;
    if (other != nullptr) moved.other += distance;
    if (scale != nullptr) moved.scale += column;
    if (bias != nullptr) moved.bias += column;
    return moved;
  }

  // Whether it is simple enough for a micro-kernel to apply in its registers: a bias, a term and a clip.
  [[nodiscard]] bool is_plain() const {
    return scale == nullptr && join <= Join::kAddBefore && activation <= Activation::kClip && spacing.gap == 0;
  }
  [[nodiscard]] float low() const { return activation == Activation::kClip ? alpha : -kInfinity; }
  [[nodiscard]] float high() const { return activation == Activation::kClip ? beta : kInfinity; }

  // Rows of `from` may be read up to the end of their last vector.
  void write(const float* from, Index from_stride, Index rows, Index columns) const;
};

}  // namespace eaves
