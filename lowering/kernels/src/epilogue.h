// What happens to a tile of results on its way from the cache to memory.
#pragma once

#include "call.h"
#include "simd.h"
#include "spacing.h"

namespace eaves {

// In the order of ACTIVATIONS and JOINS in tensor_ir/ops/kernels/epilogue.py.
enum class Activation { kNone, kClip, kGelu, kGeluTanh, kSilu, kHardSwish, kLeakyRelu, kSigmoid, kLast = kSigmoid };
enum class Join { kNone, kAddBefore, kAddAfter, kMulAfter, kLast = kMulAfter };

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
  // Null unless padding lies between the rows. The number and the place are those of the row at `data`,
  // from which `run` rows lie side by side.
  const Spacing* spacing = nullptr;
  Index first_row = 0, first_place = 0, run = kMaxSize;

  // The epilogue of a matrix of this size. Its `data` is left for the caller to set.
  static Sink read(Call& call, Index rows, Index columns);
  // The same for the call's result.
  static Sink result(Call& call, Index rows, Index columns);
  // The same for a batch of items whose rows may have padding between them. The spacing must outlive the sink.
  static Sink result(Call& call, Index batch, const Spacing& spacing, Index columns);

  [[nodiscard]] Sink at(Index row, Index column) const {
    Sink moved = *this;
    moved.first_row += row;
    moved.first_place += row;
    moved.run -= row;
    if (moved.run <= 0 && spacing != nullptr) {
      moved.first_place = spacing->place(moved.first_row);
      moved.run = spacing->run_from(moved.first_row);
    }
    const Index distance = (moved.first_place - first_place) * stride + column;
    moved.data += distance;
    if (other != nullptr) moved.other += distance;
    if (scale != nullptr) moved.scale += column;
    if (bias != nullptr) moved.bias += column;
    return moved;
  }

  // Whether it is simple enough for a micro-kernel to apply in its registers: a bias, a term and a clip.
  [[nodiscard]] bool is_plain() const {
    return scale == nullptr && join <= Join::kAddBefore && activation <= Activation::kClip;
  }
  [[nodiscard]] float low() const { return activation == Activation::kClip ? alpha : -kInfinity; }
  [[nodiscard]] float high() const { return activation == Activation::kClip ? beta : kInfinity; }

  // Rows of `from` may be read up to the end of their last vector.
  void write(const float* from, Index from_stride, Index rows, Index columns) const;
};

}  // namespace eaves
