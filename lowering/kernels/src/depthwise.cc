// The depthwise convolution, alone and between the two matmuls of an inverted bottleneck.
#include "gemm.h"
#include "window.h"

namespace eaves {
namespace {

// Neighbouring results that are computed together. Most networks' widths are multiples of it.
constexpr int kPixels = 7;
constexpr Index kChunk = 64;

// A run of results. `pixels` points to what they see, by line of taps and then by place in the line.
struct Run {
  const float* const* pixels;
  const float* weights;
  Index lines, size, channels;
  // Where the sums go. A plain sink's epilogue is applied on the way.
  const Sink* sink;
};

// With the window's size and stride known, each pixel is loaded once for all the windows that see it.
// A size of 0 stands for any window, and `pixels` then lists each tap's.
template <int Size, int Stride>
void convolve(const Run& run, Index first_channel, Index channels) {
  const Vec low = splat(run.sink->low()), high = splat(run.sink->high());
  const float* const bias = run.sink->bias;
  float* const results = run.sink->data;
  const Index stride = run.sink->stride;
  each_vector(channels, [&](Index start, auto lanes) EAVES_LAMBDA {
    const Index channel = first_channel + start;
    const float* const* pixels = run.pixels;
    const float* weights = run.weights + channel;
    Vec totals[kPixels];
    EAVES_UNROLL for (Vec& total : totals) total = bias != nullptr ? load(bias + start, lanes) : Vec{};
    if constexpr (Size == 0) {
      for (Index tap = 0; tap < run.lines * run.size; tap++) {
        const Vec w = load(weights + tap * run.channels, lanes);
        EAVES_UNROLL for (Vec& total : totals) accumulate(total, load(*pixels++ + channel, lanes), w);
      }
    } else {
      for (Index line = 0; line < run.lines; line++) {
        Vec w[Size];
        EAVES_UNROLL for (int tap = 0; tap < Size; tap++) w[tap] =
            load(weights + (line * Size + tap) * run.channels, lanes);
        EAVES_UNROLL for (int place = 0; place < (kPixels - 1) * Stride + Size; place++) {
          const Vec x = load(*pixels++ + channel, lanes);
          EAVES_UNROLL for (int i = 0; i < kPixels; i++) {
            const int tap = place - i * Stride;
            if (tap >= 0 && tap < Size) accumulate(totals[i], x, w[tap]);
          }
        }
      }
    }
    EAVES_UNROLL for (int i = 0; i < kPixels; i++) {
      store(results + i * stride + start, at_most(at_least(totals[i], low), high), lanes);
    }
  });
}

class Depthwise {
 public:
  Depthwise(const Windows& windows, const float* weights)
      : x_(windows.x),
        lines_(windows.z.size * windows.y.size),
        channels_(windows.channels),
        weights_(weights),
        convolve_(kernel_for(x_)),
        sliding_(convolve_ != convolve<0, 0>),
        per_line_(sliding_ ? (kPixels - 1) * x_.stride + x_.size : kPixels * x_.size),
        pixels_(lines_ * per_line_),
        zeros_(channels_, 0) {}

  // One line of results from position `begin` to `end`. The lines that it sees are null where they are padding.
  void line(const float* const* lines, Index begin, Index end, const Sink& sink) const {
    alignas(kCacheLine) float sums[kPixels * kChunk];
    const Sink to_sums{sums, kChunk};
    for (Index position = begin; position < end; position += kPixels) {
      find_pixels(lines, position);
      const Sink own = sink.at(position, 0);
      if (own.is_plain() && own.join == Join::kNone && position + kPixels <= end) {
        convolve_({pixels_.data(), weights_, lines_, x_.size, channels_, &own}, 0, channels_);
        continue;
      }
      for (Index channel = 0; channel < channels_; channel += kChunk) {
        const Index width = std::min(kChunk, channels_ - channel);
        convolve_({pixels_.data(), weights_, lines_, x_.size, channels_, &to_sums}, channel, width);
        own.at(0, channel).write(sums, kChunk, std::min<Index>(kPixels, end - position), width);
      }
    }
  }

 private:
  using Kernel = void (*)(const Run&, Index, Index);

  void find_pixels(const float* const* lines, Index position) const {
    const Index count = per_line_, channels = channels_, first = x_.place(position, 0);
    const bool inside = sliding_ && first >= 0 && first + count <= x_.length;
    for (Index number = 0; number < lines_; number++) {
      const float *const line = lines[number], *const zeros = zeros_.data();
      const float** __restrict pixels = &pixels_[number * count];
      if (inside && line != nullptr) {
        for (Index i = 0; i < count; i++) pixels[i] = line + (first + i) * channels;
        continue;
      }
      for (Index i = 0; i < count; i++) {
        const Index place = sliding_ ? first + i : x_.place(position + i % kPixels, i / kPixels);
        pixels[i] = line != nullptr && x_.inside(place) ? line + place * channels : zeros;
      }
    }
  }

  static Kernel kernel_for(const Sweep& x) {
    if (x.dilation == 1 && x.stride <= 2) {
      if (x.size == 3) return x.stride == 1 ? convolve<3, 1> : convolve<3, 2>;
      if (x.size == 5) return x.stride == 1 ? convolve<5, 1> : convolve<5, 2>;
      if (x.size == 7 && x.stride == 1) return convolve<7, 1>;
    }
    return convolve<0, 0>;
  }

  Sweep x_;
  Index lines_, channels_;
  const float* weights_;
  Kernel convolve_;
  bool sliding_;
  Index per_line_;
  Scratch<const float*> pixels_;
  Scratch<> zeros_;
};

}  // namespace

void depthwise(Call& call) {
  // A long line, such as a signal's only one, is cut so that all threads get some.
  constexpr Index kLongestPiece = 32 * kPixels;
  const Windows windows = Windows::read(call);
  const float* image = call.input(windows.elements());
  const float* weights = call.input(product({windows.taps(), windows.channels}));
  const Sink sink = Sink::result(call, windows.batch, windows.spacing, windows.channels);
  const Index width = windows.x.positions, pieces = ceil_div(width, kLongestPiece);
  const Index work = std::min(width, kLongestPiece) * windows.channels;
  call.threads().in_runs(windows.count() / width * pieces, work, [&](Index begin, Index end) {
    const Depthwise convolution(windows, weights);
    const Scratch<const float*> lines(windows.z.size * windows.y.size);
    for (Index piece = begin; piece < end; piece++) {
      const Index first = piece / pieces * width, start = piece % pieces * kLongestPiece;
      windows.each_run(first, 1,
                       [&](const auto run) { lines[run.taps_number] = run.line < 0 ? nullptr : image + run.line; });
      convolution.line(lines.data(), start, std::min(start + kLongestPiece, width), sink.at(first, 0));
    }
  });
}

// Expand, depthwise, project, a line at a time: the wide values between them never leave the cache.
// Either matmul may be left out.
void bottleneck(Call& call) {
  const Windows windows = Windows::read(call);
  require(windows.is_flat() && windows.y.dilation == 1, "a bottleneck takes an image and an undilated window");
  const Sweep &y = windows.y, &x = windows.x;
  const Index wide = windows.channels, pixels = product({windows.batch, y.length_room, x.length_room});
  const bool expands = call.flag(), projects = call.flag();
  const Index narrow = expands ? call.size(1) : wide, columns = projects ? call.size(1) : wide;
  const float* image = call.input(product({pixels, narrow}));
  const Panels expand = expands ? Panels::read(call, 1, narrow, wide) : Panels{};
  const Sink expanded = expands ? Sink::read(call, pixels, wide) : Sink{};
  const float* taps = call.input(product({windows.taps(), wide}));
  const Sink convolved = projects ? Sink::read(call, windows.count(), wide) : Sink{};
  const Panels project = projects ? Panels::read(call, 1, wide, columns) : Panels{};
  const Sink sink = Sink::result(call, windows.batch, windows.spacing, columns);
  require(expanded.join == Join::kNone && convolved.join == Join::kNone, "only the last step may join another value");

  // Each band expands the lines at its edges again, so there are only a few.
  const Index lines_in_all = windows.batch * y.positions, threads = call.threads().count();
  const Index bands = std::min(lines_in_all, threads * std::clamp<Index>(lines_in_all / threads / 14, 1, 4));
  const Index line_size = product({x.length, wide}), ring_size = expands ? product({y.size, line_size}) : 0;
  call.threads().each(bands, [&](Index band) {
    const Depthwise convolution(windows, taps);
    const Scratch<> ring(ring_size), between(projects ? product({x.positions, wide}) : 0);
    const Scratch<const float*> lines(y.size);
    const Scratch<Index> held(y.size, -1);
    const Index end = Threads::share(lines_in_all, bands, band + 1);
    for (Index number = Threads::share(lines_in_all, bands, band); number < end; number++) {
      for (Index tap = 0; tap < y.size; tap++) {
        const Index height = y.place(number % y.positions, tap);
        lines[tap] = nullptr;
        if (!y.inside(height)) continue;
        const Index line = number / y.positions * y.length_room + height, slot = height % y.size;
        const float* source = image + line * x.length_room * narrow;
        lines[tap] = expands ? &ring[slot * line_size] : source;
        if (!expands || std::exchange(held[slot], line) == line) continue;
        Sink to_ring = expanded;
        to_ring.data = &ring[slot * line_size];
        gemm({x.length, narrow, source, narrow}, expand, wide, to_ring);
      }
      const Sink to_result = sink.at(number * x.positions, 0);
      Sink to_between = convolved;
      to_between.data = between.data();
      convolution.line(lines.data(), 0, x.positions, projects ? to_between : to_result);
      if (projects) gemm({x.positions, wide, between.data(), wide}, project, columns, to_result);
    }
  });
}

}  // namespace eaves
