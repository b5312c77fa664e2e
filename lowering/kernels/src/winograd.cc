// Winograd's convolution of a 3x3 kernel. tensor_ir/ops/winograd.py derives the matrices, and transforms the weights.
#include "gemm.h"
#include "window.h"

namespace eaves {
namespace {

template <int Tile>
struct Matrices;

template <>
struct Matrices<2> {
  static constexpr float kInput[4][4] = {{-1, 0, 1, 0}, {0, 1, 1, 0}, {0, -1, 1, 0}, {0, -1, 0, 1}};
  static constexpr float kOutput[2][4] = {{1, 1, 1, 0}, {0, 1, -1, 1}};
};

template <>
struct Matrices<4> {
  static constexpr float kInput[6][6] = {{1, 1.5, -2, -1.5, 1, 0}, {0, -1, -2.5, -0.5, 1, 0}, {0, 1, 0.5, -2.5, 1, 0},
                                         {0, -0.5, -1, 0.5, 1, 0}, {0, 2, -1, -2, 1, 0},      {0, 1, 1.5, -2, -1.5, 1}};
  static constexpr float kOutput[4][6] = {
      {1, 1, 1, 1, 1, 0}, {0, 1, -1, 2, -0.5, 0}, {0, 1, 1, 4, 0.25, 0}, {0, 1, -1, 8, -0.125, 1}};
};

// put(row, the row of the matrix times the vector that `get` gives). Its zeros cost nothing.
template <int RowCount, int Side, class Get, class Put>
EAVES_INLINE void transform(const float (&matrix)[RowCount][Side], Get get, Put put) {
  Vec x[Side];
  EAVES_UNROLL for (int i = 0; i < Side; i++) x[i] = get(i);
  EAVES_UNROLL for (int row = 0; row < RowCount; row++) {
    Vec sum = splat(-0.F);
    EAVES_UNROLL for (int i = Side - 1; i >= 0; i--) {
      if (matrix[row][i] != 0) sum += matrix[row][i] * x[i];
    }
    put(row, sum);
  }
}

template <int Tile>
class Winograd {
 public:
  Winograd(Call& call, const Windows& windows)
      : windows_(windows),
        columns_(call.size(1)),
        image_(call.input(windows.elements())),
        weights_(Panels::read(call, kPoints, windows.channels, columns_)),
        sink_(Sink::result(call, windows.batch, windows_.spacing, columns_)),
        across_(ceil_div(windows.x.positions, Tile)),
        down_(ceil_div(windows.y.positions, Tile)),
        input_stride_(round_up(windows.channels, kPanel)),
        output_stride_(round_up(columns_, kPanel)) {}

  void run(const Threads& threads) const {
    // Elements of weights that stay in a core's cache beside the transformed tiles.
    constexpr Index kCachedWeights = 160 << 10;
    const Index tiles = windows_.batch * down_ * across_;
    const bool cached = kPoints * windows_.channels * columns_ <= kCachedWeights;
    if (cached && tiles >= 2 * kTileRows * threads.count()) {
      const Index blocks = round_up(ceil_div(tiles, 3 * kTileRows), threads.count());
      threads.each(blocks, [&](Index block) { run_block(Threads::alone(), tiles, blocks, block); });
      return;
    }
    // Each block reads all the weights, so it is long, and the threads share each of its steps.
    const Index blocks = ceil_div(tiles, (cached ? 3 : 11) * kTileRows * std::max<Index>(threads.count() / 2, 1));
    for (Index block = 0; block < blocks; block++) run_block(threads, tiles, blocks, block);
  }

 private:
  static constexpr int kSide = Tile + 2;
  static constexpr int kPoints = kSide * kSide;

  void run_block(const Threads& threads, Index tiles, Index blocks, Index block) const {
    const Index first = Threads::share(tiles, blocks, block), count = Threads::share(tiles, blocks, block + 1) - first;
    // An odd number of cache lines apart, so that the points of a tile do not evict one another.
    const Index input_point = count * input_stride_ | kPanel, output_point = count * output_stride_ | kPanel;
    const Scratch<> inputs(kPoints * input_point), outputs(kPoints * output_point), zeros(windows_.channels, 0);
    threads.in_runs(count, kPoints * input_stride_, [&](Index begin, Index end) {
      for (Index i = begin; i < end; i++) scatter(first + i, zeros.data(), &inputs[i * input_stride_], input_point);
    });
    threads.each(kPoints, [&](Index point) {
      gemm({count, windows_.channels, inputs.data() + point * input_point, input_stride_},
           weights_.from_panel(point * output_stride_ / kPanel), columns_, &outputs[point * output_point],
           output_stride_);
    });
    threads.in_runs(count, kPoints * output_stride_, [&](Index begin, Index end) {
      for (Index i = begin; i < end; i++) collect(first + i, &outputs[i * output_stride_], output_point);
    });
  }

  [[nodiscard]] Windows::Position corner(Index tile) const {
    return {tile / across_ / down_, 0, tile / across_ % down_ * Tile, tile % across_ * Tile};
  }

  void scatter(Index tile, const float* zeros, float* points, Index point_stride) const {
    const Windows::Position at = corner(tile);
    const float* pixels[kSide][kSide];
    for (int i = 0; i < kSide; i++) {
      const Index line = windows_.line(at, 0, i);
      for (int j = 0; j < kSide; j++) {
        const Index place = windows_.x.place(at.x, j);
        pixels[i][j] = line >= 0 && windows_.x.inside(place) ? image_ + line + place * windows_.channels : zeros;
      }
    }
    each_vector(windows_.channels, [&](Index channel, auto lanes) EAVES_LAMBDA {
      Vec half[kSide][kSide];
      for (int i = 0; i < kSide; i++) {
        transform(
            Matrices<Tile>::kInput, [&](int j) EAVES_LAMBDA { return load(pixels[i][j] + channel, lanes); },
            [&](int j, Vec x) EAVES_LAMBDA { half[j][i] = x; });
      }
      for (int j = 0; j < kSide; j++) {
        transform(
            Matrices<Tile>::kInput, [&](int i) EAVES_LAMBDA { return half[j][i]; },
            [&](int i, Vec x) EAVES_LAMBDA { store(points + (i * kSide + j) * point_stride + channel, x); });
      }
    });
  }

  void collect(Index tile, const float* points, Index point_stride) const {
    const Windows::Position at = corner(tile);
    const Index height = windows_.y.positions, width = windows_.x.positions;
    alignas(kCacheLine) float results[Tile][Tile][kBlockColumns];
    for (Index column = 0; column < columns_; column += kBlockColumns) {
      const Index count = std::min(kBlockColumns, columns_ - column);
      for (Index start = 0; start < count; start += kLanes) {
        Vec half[Tile][kSide];
        // The expansion multiplies by the matrices' zeros too, so what is not finite makes its whole tile NaN.
        Vec spoiled{};
        const float* source = points + column + start;
        for (int i = 0; i < kSide; i++) {
          transform(
              Matrices<Tile>::kOutput,
              [&](int j) EAVES_LAMBDA { return load(source + (i * kSide + j) * point_stride); },
              [&](int j, Vec x) EAVES_LAMBDA {
                half[j][i] = x;
                if (j == 0 || j == Tile - 1) spoiled += x * 0;
              });
        }
        for (int j = 0; j < Tile; j++) {
          transform(
              Matrices<Tile>::kOutput, [&](int i) EAVES_LAMBDA { return half[j][i]; },
              [&](int i, Vec x) EAVES_LAMBDA { store(&results[i][j][start], x + spoiled); });
        }
      }
      for (Index i = 0; i < Tile && at.y + i < height; i++) {
        sink_.at((at.image * height + at.y + i) * width + at.x, column)
            .write(results[i][0], kBlockColumns, std::min<Index>(Tile, width - at.x), count);
      }
    }
  }

  Windows windows_;
  Index columns_;
  const float* image_;
  Panels weights_;
  Sink sink_;
  Index across_, down_, input_stride_, output_stride_;
};

}  // namespace

void winograd(Call& call) {
  const Windows windows = Windows::read(call);
  const auto fits = [](const Sweep& sweep) { return sweep.size == 3 && sweep.stride == 1 && sweep.dilation == 1; };
  require(windows.is_flat() && fits(windows.y) && fits(windows.x), "the window must be 3x3");
  const Index tile = call.size();
  require(tile == 2 || tile == 4, "the tile must be 2 or 4");
  tile == 2 ? Winograd<2>(call, windows).run(call.threads()) : Winograd<4>(call, windows).run(call.threads());
}

}  // namespace eaves
