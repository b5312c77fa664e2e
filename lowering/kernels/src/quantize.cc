// Quantizing floats, or the sum of two quantized tensors, with a scale.
#include "quantize.h"

namespace eaves {
namespace {

// Rounds the vectors that `value(start, lanes)` gives.
template <class Value>
void store_quantized(Call& call, Index count, Value value) {
  constexpr Index kPiece = 1024;
  const float scale = *call.input(1);
  const Quantized result(call, count, *call.input(1));
  call.threads().in_runs(ceil_div(count, kPiece), kPiece, [&](Index begin, Index end) {
    const Index first = begin * kPiece, length = std::min(end * kPiece, count) - first;
    // The division takes longer than all the rest.
    if (scale == 1) {
      result.write(first, length, [=](Index i, auto lanes) EAVES_LAMBDA { return value(first + i, lanes); });
    } else {
      result.write(first, length, [=](Index i, auto lanes) EAVES_LAMBDA { return value(first + i, lanes) / scale; });
    }
  });
}

// (bytes - zero) * scale
class Dequantized {
 public:
  Dequantized(Call& call, Index count)
      : flip_(call.next_input().dtype == DType::kInt8 ? 0x80 : 0),
        bytes_(call.input<uint8_t>(count, flip_ != 0 ? DType::kInt8 : DType::kUint8)),
        zero_(*call.input(1)),
        scale_(*call.input(1)) {}

  template <class Count>
  EAVES_INLINE Vec operator()(Index start, Count lanes) const {
    return (__builtin_convertvector((load(bytes_ + start, lanes) ^ flip_) - flip_, Vec) - zero_) * scale_;
  }

 private:
  int32_t flip_;
  const uint8_t* bytes_;
  float zero_, scale_;
};

}  // namespace

// To the last bit.
void quantize(Call& call) {
  const Index count = call.size(1);
  store_quantized(call, count,
                  [x = call.input(count)](Index start, auto lanes) EAVES_LAMBDA { return load(x + start, lanes); });
}

void quantized_sum(Call& call) {
  const Index count = call.size(1);
  const Dequantized a(call, count), b(call, count);
  store_quantized(call, count, [=](Index start, auto lanes) EAVES_LAMBDA { return a(start, lanes) + b(start, lanes); });
}

}  // namespace eaves
