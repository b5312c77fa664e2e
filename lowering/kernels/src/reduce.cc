// Kernels that combine runs of elements: reductions, pools, softmax and the norms.
#include <cmath>

#include "epilogue.h"
#include "window.h"

namespace eaves {
namespace {

// In the order of REDUCERS in ../calls.py.
enum class Reducer { kSum, kMean, kMeanInside, kMax, kMin, kLast = kMin };

struct Sum {
  static constexpr float kNeutral = 0;
  EAVES_INLINE Vec operator()(Vec a, Vec b) const { return a + b; }
};

struct Max {
  static constexpr float kNeutral = -kInfinity;
  EAVES_INLINE Vec operator()(Vec a, Vec b) const { return maximum(a, b); }
};

struct Min {
  static constexpr float kNeutral = kInfinity;
  EAVES_INLINE Vec operator()(Vec a, Vec b) const { return minimum(a, b); }
};

template <class Body>
void with_reducer(Reducer reducer, const Body& body) {
  reducer == Reducer::kMax ? body(Max{}) : reducer == Reducer::kMin ? body(Min{}) : body(Sum{});
}

// Four at a time hide the latency of combining.
constexpr int kWays = 4;
// Longer sums are taken in parts, which keeps them accurate. The parts do not depend on the number of threads.
constexpr Index kLongestRun = 8192;
constexpr Index kTallestRun = 512;

// `term(start, lanes)` combined over a row, in every lane.
template <class Combine, class Term>
EAVES_INLINE Vec along_row(Index length, Combine combine, Term term) {
  Vec total = splat(Combine::kNeutral);
  Index start = 0;
  while (start + kWays * kLanes <= length) {
    Vec part[kWays];
    EAVES_UNROLL for (Vec& each : part) each = splat(Combine::kNeutral);
    for (const Index end = std::min(length, start + kLongestRun); start + kWays * kLanes <= end;) {
      EAVES_UNROLL for (Vec& each : part) each = combine(each, term(start, Whole{})), start += kLanes;
    }
    total = combine(total, combine(combine(part[0], part[1]), combine(part[2], part[3])));
  }
  each_vector(length - start, [&](Index i, auto lanes) EAVES_LAMBDA {
    total = combine(total, padded(term(start + i, lanes), lanes, Combine::kNeutral));
  });
  return across(total, combine);
}

// For each column, `term(row, column, lanes)` combined over the rows that `each_row` lists, and times `factor`.
template <class Combine, class EachRow, class Term>
EAVES_INLINE void down_columns(Index columns, Combine combine, EachRow each_row, Term term, float factor, float* to) {
  Index start = 0;
  for (; start + kWays * kLanes <= columns; start += kWays * kLanes) {
    Vec total[kWays];
    EAVES_UNROLL for (Vec& each : total) each = splat(Combine::kNeutral);
    each_row([&](const float* row) EAVES_LAMBDA {
      EAVES_UNROLL for (int i = 0; i < kWays; i++) total[i] = combine(total[i], term(row, start + i * kLanes, Whole{}));
    });
    EAVES_UNROLL for (int i = 0; i < kWays; i++) store(to + start + i * kLanes, total[i] * factor);
  }
  each_vector(columns - start, [&](Index i, auto lanes) EAVES_LAMBDA {
    Vec total = splat(Combine::kNeutral);
    each_row([&](const float* row) EAVES_LAMBDA { total = combine(total, term(row, start + i, lanes)); });
    store(to + start + i, total * factor, lanes);
  });
}

constexpr auto kElement = [](const float* row, Index column, auto lanes)
                              EAVES_LAMBDA { return load(row + column, lanes); };

// (outer, length, inner), to be combined along its middle axis.
struct Layers {
  const float* data;
  Index outer, length, inner;
};

template <class Combine>
void reduce_elements(const Threads& threads, const Layers& x, Combine combine, float factor, float* to);

// `term_for(layer, first_column)` gives the term of `down_columns`.
template <class Combine, class TermFor>
void reduce_layers(const Threads& threads, const Layers& x, Combine combine, TermFor term_for, float factor,
                   float* to) {
  constexpr Index kWidestPiece = 256;
  const Index limit = x.inner == 1 ? kLongestRun : std::clamp<Index>(4 * kLongestRun / x.inner, 64, kTallestRun);
  const Index parts = ceil_div(x.length, limit), pieces = ceil_div(x.inner, kWidestPiece);
  const Scratch<> partial(parts > 1 ? x.outer * parts * x.inner : 0);
  float* const totals = parts > 1 ? partial.data() : to;
  const float own_factor = parts > 1 ? 1 : factor;
  const Index work = std::min(x.length, limit) * std::min(x.inner, kWidestPiece);
  threads.in_runs(x.outer * parts * pieces, work, [&](Index begin, Index end) {
    for (Index task = begin; task < end; task++) {
      const Index run = pieces == 1 ? task : task / pieces, column = (task - run * pieces) * kWidestPiece;
      const Index layer = parts == 1 ? run : run / parts, first = (run - layer * parts) * limit;
      const Index count = std::min(limit, x.length - first);
      const float* start = x.data + (layer * x.length + first) * x.inner + column;
      const auto term = term_for(layer, column);
      if constexpr (std::is_same_v<decltype(term), decltype(kElement)>) {
        if (x.inner == 1) {
          const auto element = [&](Index i, auto lanes) EAVES_LAMBDA { return load(start + i, lanes); };
          totals[run] = along_row(count, combine, element)[0] * own_factor;
          continue;
        }
      }
      const auto each_row = [&](auto body) EAVES_LAMBDA {
        for (Index row = 0; row < count; row++) body(start + row * x.inner);
      };
      down_columns(std::min(kWidestPiece, x.inner - column), combine, each_row, term, own_factor,
                   totals + run * x.inner + column);
    }
  });
  if (parts > 1) reduce_elements(threads, Layers{partial.data(), x.outer, parts, x.inner}, combine, factor, to);
}

template <class Combine>
void reduce_elements(const Threads& threads, const Layers& x, Combine combine, float factor, float* to) {
  reduce_layers(threads, x, combine, [](Index /*layer*/, Index /*column*/) { return kElement; }, factor, to);
}

float reciprocal(Index count) { return 1 / static_cast<float>(count); }

// Gives each channel the mean of its group.
void average_groups(float* channels, Index groups, Index width) {
  for (float* group = channels; group < channels + groups * width; group += width) {
    float total = 0;
    for (Index i = 0; i < width; i++) total += group[i];
    std::fill_n(group, width, total * reciprocal(width));
  }
}

// Stores a matrix of which `value(row)(column, lanes)` gives the vectors.
template <class Value>
EAVES_INLINE void write_rows(const Sink& sink, Index begin, Index end, Index columns, Value value) {
  const Index stride = round_up(columns, kLanes), most = std::clamp<Index>(4096 / stride, 1, 8);
  const Scratch<> tile(most * stride);
  for (Index first = begin; first < end; first += most) {
    const Index rows = std::min(most, end - first);
    for (Index row = 0; row < rows; row++) {
      const auto vector = value(first + row);
      each_vector(columns, [&](Index i, auto lanes) EAVES_LAMBDA { store(&tile[row * stride + i], vector(i, lanes)); });
    }
    sink.at(first, 0).write(tile.data(), stride, rows, columns);
  }
}

// Calls `body(row, columns, largest, result_row)` for each row of the call's matrix.
template <class Body>
void each_row_and_peak(Call& call, Body body) {
  const Index rows = call.size(1), columns = call.size(1);
  const float* input = call.input(product({rows, columns}));
  float* result = call.output(rows * columns);
  call.threads().in_runs(rows, 2 * columns, [&](Index begin, Index end) {
    for (Index row = begin; row < end; row++) {
      const float* x = input + row * columns;
      const Vec top = along_row(columns, Max{}, [&](Index i, auto lanes) EAVES_LAMBDA { return load(x + i, lanes); });
      body(x, columns, top, result + row * columns);
    }
  });
}

// Calls `body(place, pixels, each_pixel)` for each window. The last two cover the taps that lie in the image.
template <class T, class Body>
void each_window(const Threads& threads, const Windows& windows, const T* image, Body body) {
  const Index channels = windows.channels;
  const Sweep &z = windows.z, &y = windows.y, &x = windows.x;
  threads.in_runs(windows.count(), std::min<Index>(windows.taps(), 64) * channels, [&](Index begin, Index end) {
    Windows::Position at = windows.position(begin);
    for (Index number = begin; number < end; number++, windows.advance(at)) {
      const Index z0 = z.first_tap(at.z), z1 = z.end_tap(at.z), y0 = y.first_tap(at.y), y1 = y.end_tap(at.y);
      const Index x0 = x.first_tap(at.x), x1 = x.end_tap(at.x);
      body(windows.spacing.place(number), (z1 - z0) * (y1 - y0) * (x1 - x0), [&](auto visit) EAVES_LAMBDA {
        for (Index i = z0; i < z1; i++) {
          for (Index j = y0; j < y1; j++) {
            const T* line = image + windows.line(at, i, j);
            for (Index k = x0; k < x1; k++) visit(line + x.place(at.x, k) * channels);
          }
        }
      });
    }
  });
}

template <class Byte>
void max_pool(Call& call, const Windows& windows, DType dtype) {
  constexpr Index kRun = 16;
  typedef Byte Run __attribute__((vector_size(kRun)));  // NOLINT(modernize-use-using)
  const Index channels = windows.channels;
  const Byte* image = call.input<Byte>(windows.elements(), dtype);
  Byte* result = call.output<Byte>(product({windows.rows(), channels}), dtype);
  each_window(call.threads(), windows, image, [&](Index number, Index /*pixels*/, auto each_pixel) EAVES_LAMBDA {
    const auto reduce = [&](Index first, auto zeros) EAVES_LAMBDA {
      using Bytes = decltype(zeros);
      Bytes top = zeros + std::numeric_limits<Byte>::min();
      each_pixel([&](const Byte* pixel) EAVES_LAMBDA {
        const auto x = read<Bytes>(pixel + first);
        top = x > top ? x : top;
      });
      std::memcpy(result + number * channels + first, &top, sizeof top);
    };
    for (Index first = 0; channels < kRun && first < channels; first++) reduce(first, Byte{});
    // The last run overlaps the one before it.
    for (Index first = 0; channels >= kRun && first < channels; first += kRun) {
      reduce(std::min(first, channels - kRun), Run{});
    }
  });
}

}  // namespace

void reduce(Call& call) {
  const auto reducer = call.choice<Reducer>();
  const Index outer = call.size(1), length = call.size(1), inner = call.size(1);
  const Layers x{call.input(product({outer, length, inner})), outer, length, inner};
  float* result = call.output(outer * inner);
  const float factor = reducer == Reducer::kMean ? reciprocal(length) : 1;
  with_reducer(reducer, [&](auto combine) { reduce_elements(call.threads(), x, combine, factor, result); });
}

void pool(Call& call) {
  const auto reducer = call.choice<Reducer>();
  const Windows windows = Windows::read(call);
  if (call.result().dtype != DType::kFloat32) {
    require(reducer == Reducer::kMax, "bytes have only a max pool");
    return call.result().dtype == DType::kInt8 ? max_pool<int8_t>(call, windows, DType::kInt8)
                                               : max_pool<uint8_t>(call, windows, DType::kUint8);
  }
  const float* image = call.input(windows.elements());
  float* result = call.output(product({windows.rows(), windows.channels}));
  const Index channels = windows.channels, taps = windows.taps();
  with_reducer(reducer, [&](auto combine) {
    each_window(call.threads(), windows, image, [&](Index number, Index inside, auto each_pixel) EAVES_LAMBDA {
      const float factor = reciprocal(reducer == Reducer::kMean ? taps : reducer == Reducer::kMeanInside ? inside : 1);
      down_columns(channels, combine, each_pixel, kElement, factor, result + number * channels);
    });
  });
}

void softmax(Call& call) {
  each_row_and_peak(call, [](const float* x, Index columns, Vec top, float* y) EAVES_LAMBDA {
    const Vec factor = 1.F / along_row(columns, Sum{}, [&](Index i, auto lanes) EAVES_LAMBDA {
                         const Vec raised = exp2((load(x + i, lanes) - top) * kLog2E);
                         store(y + i, raised, lanes);
                         return raised;
                       });
    each_vector(columns, [&](Index i, auto lanes) EAVES_LAMBDA { store(y + i, load(y + i, lanes) * factor, lanes); });
  });
}

// As in its expansion, the 1 that a largest element gives is kept out of the sum.
void log_softmax(Call& call) {
  each_row_and_peak(call, [](const float* x, Index columns, Vec top, float* y) EAVES_LAMBDA {
    const auto shifted = [&](Index i, auto lanes) EAVES_LAMBDA { return load(x + i, lanes) - top; };
    Vec peaks{};
    const Vec others = along_row(columns, Sum{}, [&](Index i, auto lanes) EAVES_LAMBDA {
      const Vec below = shifted(i, lanes);
      peaks += padded(below == 0 ? splat(1) : Vec{}, lanes, 0);
      return below == 0 ? Vec{} : exp2(below * kLog2E);
    });
    const float total = std::log1p(others[0] + (sum_across(peaks)[0] - 1));
    each_vector(columns, [&](Index i, auto lanes) EAVES_LAMBDA { store(y + i, shifted(i, lanes) - total, lanes); });
  });
}

// The layer norm of each row or, if it is not centred, the RMS norm.
void row_norm(Call& call) {
  const Spacing spacing = Spacing::read(call);
  const Index batch = call.size(1), columns = call.size(1), rows = product({batch, spacing.size()});
  const bool centred = call.flag();
  const float epsilon = call.number();
  const auto count = static_cast<float>(columns);
  const float* input = call.input(product({batch, spacing.room(), columns}));
  const Sink sink = Sink::result(call, batch, spacing, columns);
  call.threads().in_runs(rows, columns, [&](Index begin, Index end) {
    write_rows(sink, begin, end, columns, [&](Index row) EAVES_LAMBDA {
      const float* x = input + spacing.place(row) * columns;
      const auto element = [x](Index i, auto lanes) EAVES_LAMBDA { return load(x + i, lanes); };
      // Summed from the first element, equal values have exactly their mean, and so a norm of 0.
      const float first = x[0];
      const auto shifted = [&](Index i, auto lanes) EAVES_LAMBDA { return element(i, lanes) - first; };
      const Vec mean = splat(centred ? first + along_row(columns, Sum{}, shifted)[0] / count : 0);
      const Vec squares = along_row(columns, Sum{}, [&](Index i, auto lanes) EAVES_LAMBDA {
        const Vec centred = element(i, lanes) - mean;
        return centred * centred;
      });
      const Vec factor = splat(1 / std::sqrt(squares[0] / count + epsilon));
      return [=](Index i, auto lanes) EAVES_LAMBDA { return (element(i, lanes) - mean) * factor; };
    });
  });
}

// The layer norm of a channels-last image, over all its pixels and each group of its channels.
void group_norm(Call& call) {
  const Index images = call.size(1), pixels = call.size(1), groups = call.size(1), width = call.size(1);
  const float epsilon = call.number();
  const Index channels = product({groups, width});
  const Layers x{call.input(product({images, pixels, channels})), images, pixels, channels};
  const Sink sink = Sink::result(call, images * pixels, channels);
  const Scratch<> means(images * channels), factors(images * channels);
  reduce_elements(call.threads(), x, Sum{}, reciprocal(pixels), means.data());
  average_groups(means.data(), images * groups, width);
  const auto square_for = [&](Index image, Index column) {
    return [mean = &means[image * channels + column]](const float* row, Index i, auto lanes) EAVES_LAMBDA {
      const Vec centred = load(row + i, lanes) - load(mean + i, lanes);
      return centred * centred;
    };
  };
  reduce_layers(call.threads(), x, Sum{}, square_for, reciprocal(pixels), factors.data());
  average_groups(factors.data(), images * groups, width);
  for (Index i = 0; i < images * channels; i++) factors[i] = 1 / std::sqrt(factors[i] + epsilon);
  call.threads().in_runs(images * pixels, channels, [&](Index begin, Index end) {
    write_rows(sink, begin, end, channels, [&](Index row) EAVES_LAMBDA {
      const Index own = row / pixels * channels;
      return [pixel = x.data + row * channels, mean = &means[own], factor = &factors[own]](Index i, auto lanes)
                 EAVES_LAMBDA { return (load(pixel + i, lanes) - load(mean + i, lanes)) * load(factor + i, lanes); };
    });
  });
}

}  // namespace eaves
