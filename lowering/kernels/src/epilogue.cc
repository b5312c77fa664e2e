#include "epilogue.h"

namespace eaves {
namespace {

EAVES_INLINE Vec gelu(Vec x) {
  // The logarithm of the normal distribution's tail, fitted so that the tail is within 1.2e-7. By 16 it underflows.
  const Vec z = at_most(bits_as<Vec>(bits_as<BitVec>(x) & 0x7fffffffU), splat(16));
  const Vec high = ((1.7755578e-5F * z - 6.4776013e-4F) * z + 7.7240483e-3F) * z - 5.2926742e-2F;
  const Vec tail = exp2(((high * z - 0.45908274F) * z - 1.1511169F) * z - 1.F);
  return x * (x > 0 ? 1.F - tail : tail);
}

template <Activation Kind>
EAVES_INLINE Vec activate(Vec x, Vec alpha, Vec beta) {
  switch (Kind) {
    case Activation::kNone:
      return x;
    case Activation::kClip:
      return at_most(at_least(x, alpha), beta);
    case Activation::kGelu:
      return gelu(x);
    case Activation::kGeluTanh:
      return x / (1.F + exp2(x * (-2.3022082F - 0.10294324F * x * x)));
    case Activation::kSilu:
      return x / (1.F + exp2(x * (alpha * -kLog2E)));
    case Activation::kHardSwish:
      return x * at_most(at_least(x * alpha + beta, Vec{}), splat(1));
    case Activation::kLeakyRelu:
      return x < 0 ? x * alpha : x;
    case Activation::kSigmoid:
      return sigmoid(x);
  }
  return x;
}

template <Activation Kind>
void write_activated(const Sink& sink, const float* from, Index from_stride, Index rows, Index columns) {
  const Vec alpha = splat(sink.alpha), beta = splat(sink.beta);
  const Index stride = sink.stride;
  const Join join = sink.join;
  each_vector(columns, [&](Index column, auto lanes) EAVES_LAMBDA {
    const Vec scale = sink.scale != nullptr ? load(sink.scale + column, lanes) : splat(1);
    const Vec bias = sink.bias != nullptr ? load(sink.bias + column, lanes) : splat(-0.F);
    const float* source = from + column;
    float* const to = sink.data + column;
    if (join == Join::kNone) {
      for (Index row = 0; row < rows; row++) {
        store(to + row * stride, activate<Kind>(load(source + row * from_stride) * scale + bias, alpha, beta), lanes);
      }
      return;
    }
    const float* const others = sink.other + column;
    for (Index row = 0; row < rows; row++) {
      const Vec other = load(others + row * stride, lanes), x = load(source + row * from_stride) * scale + bias;
      const Vec y = activate<Kind>(join == Join::kAddBefore ? x + other : x, alpha, beta);
      store(to + row * stride, join == Join::kAddBefore ? y : join == Join::kAddAfter ? y + other : y * other, lanes);
    }
  });
}

}  // namespace

Sink Sink::read(Call& call, Index rows, Index columns) {
  Sink sink;
  sink.stride = columns;
  if (call.flag()) sink.scale = call.input(columns);
  if (call.flag()) sink.bias = call.input(columns);
  sink.join = call.choice<Join>();
  if (sink.join != Join::kNone) sink.other = call.input(product({rows, columns}));
  sink.activation = call.choice<Activation>();
  sink.alpha = call.number();
  sink.beta = call.number();
  return sink;
}

Sink Sink::result(Call& call, Index rows, Index columns) {
  Sink sink = read(call, rows, columns);
  sink.data = call.output(product({rows, columns}));
  return sink;
}

Sink Sink::result(Call& call, Index batch, const Spacing& spacing, Index columns) {
  Sink sink = result(call, product({batch, spacing.room()}), columns);
  if (spacing.has_gaps()) sink.spacing = &spacing, sink.run = spacing.run_from(0);
  return sink;
}

void Sink::write(const float* from, Index from_stride, Index rows, Index columns) const {
  using A = Activation;
  static constexpr void (*kWriters[])(const Sink&, const float*, Index, Index, Index) = {
      write_activated<A::kNone>,      write_activated<A::kClip>,    write_activated<A::kGelu>,
      write_activated<A::kGeluTanh>,  write_activated<A::kSilu>,    write_activated<A::kHardSwish>,
      write_activated<A::kLeakyRelu>, write_activated<A::kSigmoid>,
  };
  const auto writer = kWriters[static_cast<int>(activation)];
  if (rows <= run) return writer(*this, from, from_stride, rows, columns);
  for (Index row = 0, more = 0; row < rows; row += more) {
    const Sink next = at(row, 0);
    writer(next, from + row * from_stride, from_stride, more = std::min(next.run, rows - row), columns);
  }
}

}  // namespace eaves
