// Kernels that walk along one axis in order: running sums, and the places of the best elements.
#include <cmath>

#include "call.h"
#include "simd.h"

namespace eaves {
namespace {

constexpr int kPlaceBits = 32;

// Orders as the floats do, except that the zeros are equal and every NaN is the greatest.
uint32_t rank_of(float x) {
  if (std::isnan(x)) return UINT32_MAX;
  const auto bits = bits_as<uint32_t>(x == 0 ? 0.F : x);
  return x < 0 ? ~bits : bits | 1U << 31;
}

// Leaves the `count` best elements first in `best`, in order. Each is its rank above its place, so ties keep their
// order. Whenever `best` is full it is cut to `count`, and the worst that stays is the bar for those to come.
void select(const float* x, Index length, Index stride, Index count, bool descending, uint64_t* best, Index room) {
  const float sign = descending ? 1 : -1;
  float bar = NAN;
  Index held = 0;
  for (Index place = 0; place < length; place++) {
    const float value = x[place * stride];
    if (sign * value <= bar) continue;
    best[held++] = uint64_t{descending ? ~rank_of(value) : rank_of(value)} << kPlaceBits | place;
    if (held < room) continue;
    std::nth_element(best, best + count - 1, best + held);
    held = count;
    bar = sign * x[static_cast<uint32_t>(best[count - 1]) * stride];
  }
  std::nth_element(best, best + count - 1, best + held);
  std::sort(best, best + count);
}

}  // namespace

void cumsum(Call& call) {
  constexpr Index kWidestPiece = 512;
  const Index outer = call.size(1), length = call.size(1), inner = call.size(1);
  const float* input = call.input(product({outer, length, inner}));
  float* result = call.output(outer * length * inner);
  const Index pieces = ceil_div(inner, kWidestPiece);
  call.threads().in_runs(outer * pieces, length * std::min(inner, kWidestPiece), [&](Index begin, Index end) {
    for (Index task = begin; task < end; task++) {
      const Index column = task % pieces * kWidestPiece, width = std::min(kWidestPiece, inner - column);
      const float* x = input + task / pieces * length * inner + column;
      float* y = result + (x - input);
      std::copy_n(x, width, y);
      for (Index row = inner; row < length * inner; row += inner) {
        each_vector(width, [&](Index i, auto lanes) EAVES_LAMBDA {
          store(y + row + i, load(y + row - inner + i, lanes) + load(x + row + i, lanes), lanes);
        });
      }
    }
  });
}

void top_k(Call& call) {
  const Index outer = call.size(1), length = call.size(1, Index{1} << kPlaceBits), inner = call.size(1);
  const Index count = call.size(1, length);
  const bool descending = call.flag();
  const float* input = call.input(product({outer, length, inner}));
  auto* result = call.output<int64_t>(outer * count * inner, DType::kInt64);
  call.threads().in_runs(outer * inner, length, [&](Index begin, Index end) {
    const Index room = 2 * count + 8;
    const Scratch<uint64_t> best(room);
    for (Index row = begin; row < end; row++) {
      const Index layer = row / inner, column = row % inner;
      select(input + layer * length * inner + column, length, inner, count, descending, best.data(), room);
      for (Index i = 0; i < count; i++) result[(layer * count + i) * inner + column] = static_cast<uint32_t>(best[i]);
    }
  });
}

}  // namespace eaves
