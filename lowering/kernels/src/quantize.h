// Rounding to 8 bits: clamp(round(x) + zero).
#pragma once

#include "call.h"
#include "simd.h"

namespace eaves {

// The call's result, as `count` bytes of either sign.
class Quantized {
 public:
  Quantized() = default;
  Quantized(Call& call, Index count, float zero)
      : zero_(zero),
        low_(call.result().dtype == DType::kInt8 ? -128 : 0),
        bytes_(call.output<uint8_t>(count, low_ < 0 ? DType::kInt8 : DType::kUint8)) {}

  explicit operator bool() const { return bytes_ != nullptr; }

  // Stores the vectors that `value(start, lanes)` gives, from element `first` on.
  template <class Value>
  EAVES_INLINE void write(Index first, Index count, Value value) const {
    const Vec zero = splat(zero_), low = splat(low_), high = low + 255;
    each_vector(count, [=, to = bytes_ + first](Index i, auto lanes) EAVES_LAMBDA {
      const Vec steps = at_most(at_least(rounded(value(i, lanes)) + zero, low), high);
      store(to + i, __builtin_convertvector(steps == steps ? steps : Vec{}, IntVec), lanes);
    });
  }

 private:
  float zero_ = 0, low_ = 0;
  uint8_t* bytes_ = nullptr;
};

}  // namespace eaves
