#include "gemm.h"

#include <array>

namespace eaves {
namespace {

constexpr int kPanelVectors = kPanel / kLanes;
constexpr int kBlockPanels = kBlockColumns / kPanel;
// The depth of a block of weights, which must stay in the second-level cache together with the next one.
constexpr Index kBlockDepth = 512;
// The fewest columns that a tile can have. Narrower vectors than this would only add micro-kernels.
constexpr int kStrip = std::max(kLanes, 8);
constexpr int kPanelStrips = kPanel / kStrip, kBlockStrips = kBlockColumns / kStrip;
// With more rows, widening a block of 16-bit weights once costs less than widening it in each tile.
constexpr Index kWidenRows = 24;
constexpr Index kMaxRows = 44 * kTileRows;

// As many as have their sums in three quarters of the registers.
constexpr int most_strips(int rows) { return std::min(kRegisters * 3 / 4 * kLanes / kStrip / rows, kBlockStrips); }

// The widest tile of whole panels that divides a block.
constexpr int usual_strips(int rows) {
  return most_strips(rows) == kBlockStrips       ? kBlockStrips
         : most_strips(rows) >= kBlockStrips / 2 ? kBlockStrips / 2
                                                 : kPanelStrips;
}

struct Tile {
  const float* const* a;
  Index a_segment_stride;
  Index a_offset;
  Index segments;
  Index length;
  const std::byte* b;
  Index b_panel_bytes;
  float* c;
  Index c_stride;
  // What is added to the sums, if anything: a matrix, and a row. With the latter, they are also clipped.
  const float* term;
  Index term_stride;
  const float* bias;
  float low, high;
  // Walks through a part of the next block of weights, which then comes from memory while this one is multiplied.
  uintptr_t ahead;
  Index ahead_step;
};

template <class Weight, int RowCount, int StripCount>
void micro_kernel(const Tile& tile) {
  constexpr int kVectors = StripCount * kStrip / kLanes;
  constexpr Index kRowBytes = kPanel * sizeof(Weight);
  Vec sums[RowCount][kVectors] = {};
  const std::byte* b = tile.b;
  const Index panel_bytes = tile.b_panel_bytes, ahead_step = tile.ahead_step;
  uintptr_t ahead = tile.ahead;
  for (Index segment = 0; segment < tile.segments; segment++) {
    const float* a[RowCount];
    EAVES_UNROLL for (int i = 0; i < RowCount; i++) a[i] = tile.a[segment * tile.a_segment_stride + i] + tile.a_offset;
    const auto step = [&](Index k) EAVES_LAMBDA {
      const auto weights = [&](int j) EAVES_LAMBDA {
        const std::byte* row = b + j / kPanelVectors * panel_bytes;
        return load(reinterpret_cast<const Weight*>(row) + j % kPanelVectors * kLanes);
      };
      // The shorter side waits in registers while the other passes by.
      if constexpr (RowCount < kVectors) {
        Vec x[RowCount];
        EAVES_UNROLL for (int i = 0; i < RowCount; i++) x[i] = splat(a[i][k]);
        EAVES_UNROLL for (int j = 0; j < kVectors; j++) {
          const Vec w = weights(j);
          EAVES_UNROLL for (int i = 0; i < RowCount; i++) accumulate(sums[i][j], x[i], w);
        }
      } else {
        Vec w[kVectors];
        EAVES_UNROLL for (int j = 0; j < kVectors; j++) w[j] = weights(j);
        EAVES_UNROLL for (int i = 0; i < RowCount; i++) {
          const Vec x = splat(a[i][k]);
          EAVES_UNROLL for (int j = 0; j < kVectors; j++) accumulate(sums[i][j], x, w[j]);
        }
      }
      b += kRowBytes;
    };
    const Index length = tile.length;
    Index k = 0;
    _Pragma("GCC unroll 1") for (; k < length % 4; k++) step(k);
    for (; k < length; k += 4) {
      EAVES_UNROLL for (int i = 0; i < 4; i++) {
        if (i % 2 == 0) prefetch_to_l2(std::exchange(ahead, ahead + ahead_step));
        step(k + i);
      }
    }
  }
  float* const c = tile.c;
  const float *const term = tile.term, *const bias = tile.bias;
  const Index c_stride = tile.c_stride, term_stride = tile.term_stride;
  const Vec low = splat(tile.low), high = splat(tile.high);
  const auto finish = [&](bool adds_term, bool adds_bias) EAVES_LAMBDA {
    EAVES_UNROLL for (int i = 0; i < RowCount; i++) {
      EAVES_UNROLL for (int j = 0; j < kVectors; j++) {
        const Vec x = adds_term ? sums[i][j] + load(term + i * term_stride + j * kLanes) : sums[i][j];
        store(c + i * c_stride + j * kLanes, adds_bias ? at_most(at_least(x + load(bias + j * kLanes), low), high) : x);
      }
    }
  };
  if (bias != nullptr) {
    term != nullptr ? finish(true, true) : finish(false, true);
  } else {
    term != nullptr ? finish(true, false) : finish(false, false);
  }
}

using MicroKernel = void (*)(const Tile&);

template <class Weight, int... Number>
constexpr std::array<MicroKernel, sizeof...(Number)> all_sizes(std::integer_sequence<int, Number...> /*numbers*/) {
  return {micro_kernel<Weight, Number / kBlockStrips + 1,
                       std::min(Number % kBlockStrips + 1, most_strips(Number / kBlockStrips + 1))>...};
}

// By the number of rows and then of strips, each from 1.
const MicroKernel* micro_kernels(DType dtype) {
  constexpr std::make_integer_sequence<int, kTileRows * kBlockStrips> kSizes;
  static constexpr auto kFloat32 = all_sizes<float>(kSizes), kFloat16 = all_sizes<Float16>(kSizes),
                        kBFloat16 = all_sizes<BFloat16>(kSizes);
  return (dtype == DType::kFloat32 ? kFloat32 : dtype == DType::kFloat16 ? kFloat16 : kBFloat16).data();
}

// The part of the depth that one pass covers: some whole segments, or a part of one.
struct Pass {
  Index segment, segments, start, length;
};

// Where the sums of a block go: to `c`, and after the last pass from there to the sink, if there is one.
struct Target {
  float* c;
  Index c_stride;
  bool keeps_rows;
  bool add;
  const Sink* sink;
};

// What the next pass will read.
struct Ahead {
  uintptr_t start;
  Index panel_bytes;
  Index row_bytes;
};

void prefetch_tile(const float* start, Index stride, Index rows, Index columns) {
  for (Index row = 0; row < rows; row++) {
    for (Index column = 0; column < columns; column += kPanel)
      prefetch_to_l2(address_of(start + row * stride + column));
  }
}

void multiply_block(const Rows& a, const Pass& pass, const Panels& b, Index columns, const Target& target,
                    const Ahead& ahead) {
  static constexpr float kNoBias[kBlockColumns] = {};
  const MicroKernel* kernels = micro_kernels(b.dtype);
  const Index strips = ceil_div(columns, kStrip);
  // A block of a panel and a half fits in one lower tile, where a tile for its last strip alone would be slow.
  const Index height = strips > most_strips(kTileRows) && strips <= most_strips(4) ? 4 : kTileRows;
  const Index tiles = ceil_div(a.count, height);
  const Sink* const sink = target.sink;
  const bool plain =
      sink != nullptr && sink->is_plain() && columns % kStrip == 0 && (sink->other == nullptr || !target.add);
  const float* starts[kTileRows];
  Tile tile{};
  tile.a = starts;
  tile.a_segment_stride = a.count;
  tile.a_offset = a.offset + pass.start;
  tile.segments = pass.segments;
  tile.length = pass.length;
  tile.b_panel_bytes = b.panel_bytes();
  if (plain) tile.low = sink->low(), tile.high = sink->high();
  const auto calls =
      static_cast<uint32_t>(std::max<Index>(tiles * ceil_div(strips, most_strips(static_cast<int>(height))), 1));
  tile.ahead_step =
      std::min<uint32_t>((2 * kBlockPanels * static_cast<uint32_t>(ahead.row_bytes) - 1) / calls + 1, kCacheLine);
  const Index ahead_per_call = tile.ahead_step * (pass.length / 2) * pass.segments;
  // The last tiles are a row lower, rather than the very last one being a row or two high, which is slow.
  const Index spare = tiles * height - a.count;
  for (Index number = 0, row = 0, call = 0; number < tiles; number++) {
    const Index left = tiles - number;
    const Index rows = spare > tiles ? ceil_div(a.count - row, left) : left > spare ? height : height - 1;
    if (a.table != nullptr) {
      tile.a = a.table + pass.segment * a.count + row;
    } else {
      EAVES_UNROLL for (Index i = 0; i < kTileRows; i++) starts[i] = a.first + (row + std::min(i, rows - 1)) * a.stride;
    }
    const Sink own = sink != nullptr ? sink->at(row, 0) : Sink{};
    if (own.other != nullptr) prefetch_tile(own.other, own.stride, rows, columns);
    const bool direct = plain && rows <= own.run;
    tile.c_stride = direct ? own.stride : target.c_stride;
    tile.term_stride = target.add ? target.c_stride : tile.c_stride;
    // The tile's first column.
    float* const sums = direct ? own.data : target.c + (target.keeps_rows ? row * target.c_stride : 0);
    const float* const term = target.add ? target.c + row * target.c_stride : direct ? own.other : nullptr;
    const float* const bias = !direct ? nullptr : own.bias != nullptr ? own.bias : kNoBias;
    const Index most = most_strips(static_cast<int>(rows)), usual = usual_strips(static_cast<int>(rows));
    for (Index strip = 0; strip < strips; call++) {
      const Index panel = strip / kPanelStrips, width = strips - strip <= most ? strips - strip : usual;
      tile.b = b.data + panel * tile.b_panel_bytes;
      tile.c = sums + panel * kPanel;
      tile.term = term != nullptr ? term + panel * kPanel : nullptr;
      tile.bias = bias != nullptr ? bias + panel * kPanel : nullptr;
      tile.ahead = ahead.start + call % kBlockPanels * ahead.panel_bytes + call / kBlockPanels * ahead_per_call;
      kernels[(rows - 1) * kBlockStrips + width - 1](tile);
      strip += width;
    }
    if (sink != nullptr && !direct) own.write(sums, target.c_stride, rows, columns);
    row += rows;
  }
}

class Passes {
 public:
  explicit Passes(const Rows& a) : segments_(a.segments), length_(a.length) {
    if (length_ > kBlockDepth) {
      parts_ = ceil_div(length_, kBlockDepth);
      part_length_ = round_up(ceil_div(length_, parts_), kPanel);
      parts_ = ceil_div(length_, part_length_);
      count_ = segments_ * parts_;
    } else if (segments_ > 1) {
      count_ = ceil_div(segments_, kBlockDepth / std::max<Index>(length_, 1));
    }
  }

  [[nodiscard]] Index count() const { return count_; }

  Pass operator[](Index number) const {
    if (count_ == 1) return {0, segments_, 0, length_};
    if (parts_ > 1) {
      const Index start = number % parts_ * part_length_;
      return {number / parts_, 1, start, std::min(part_length_, length_ - start)};
    }
    const Index first = Threads::share(segments_, count_, number);
    return {first, Threads::share(segments_, count_, number + 1) - first, 0, length_};
  }

 private:
  Index segments_, length_, parts_ = 1, part_length_ = 0, count_ = 1;
};

void multiply(const Rows& a, const Panels& b, Index columns, const Sink* sink, float* c, Index c_stride, bool add) {
  const Passes passes(a);
  const bool keeps_rows = sink == nullptr || passes.count() > 1;
  const bool widens = b.dtype != DType::kFloat32 && a.count > kWidenRows;
  const Scratch<> sums(sink == nullptr ? 0 : (keeps_rows ? a.count : kTileRows) * kBlockColumns);
  const Scratch<> widened(widens ? kBlockDepth * kBlockColumns : 0);
  for (Index column = 0; column < columns; column += kBlockColumns) {
    const Index width = std::min(kBlockColumns, columns - column);
    const Panels block = b.from_panel(column / kPanel);
    const Sink block_sink = sink != nullptr ? sink->at(0, column) : Sink{};
    for (Index number = 0; number < passes.count(); number++) {
      const Pass pass = passes[number];
      const Index depth = pass.segments * pass.length;
      const bool last = number + 1 == passes.count();
      Panels weights = block.from_row(pass.segment * a.length + pass.start);
      const uintptr_t next = last ? address_of(block.data) + ceil_div(width, kPanel) * b.panel_bytes()
                                  : address_of(weights.data) + depth * b.row_bytes();
      if (widens) {
        for (Index j = 0; j < width; j += kPanel) weights.from_panel(j / kPanel).widen(depth, &widened[j * depth]);
        weights = Panels::of(widened.data(), depth);
      }
      const Target target{sink != nullptr ? sums.data() : c + column, sink != nullptr ? kBlockColumns : c_stride,
                          keeps_rows, add || number > 0, sink != nullptr && last ? &block_sink : nullptr};
      multiply_block(a, pass, weights, width, target, {next, b.panel_bytes(), b.row_bytes()});
    }
  }
}

template <class Weight>
void widen_all(const std::byte* from, Index count, float* to) {
  for (Index i = 0; i < count; i += kLanes) store(to + i, load(reinterpret_cast<const Weight*>(from) + i));
}

}  // namespace

Panels Panels::read(Call& call, Index count, Index depth, Index columns) {
  const DType dtype = call.next_input().dtype;
  require(dtype == DType::kFloat32 || dtype == DType::kFloat16 || dtype == DType::kBFloat16, "weights must be floats");
  return {call.input<std::byte>(product({count, depth, round_up(columns, kPanel)}), dtype), dtype, depth};
}

void Panels::widen(Index rows, float* to) const {
  const auto widen = dtype == DType::kFloat32   ? widen_all<float>
                     : dtype == DType::kFloat16 ? widen_all<Float16>
                                                : widen_all<BFloat16>;
  widen(data, rows * kPanel, to);
}

void gemm(const Rows& a, const Panels& b, Index columns, const Sink& sink) {
  multiply(a, b, columns, &sink, nullptr, 0, false);
}

void gemm(const Rows& a, const Panels& b, Index columns, float* c, Index c_stride, bool add) {
  multiply(a, b, columns, nullptr, c, c_stride, add);
}

Partition::Partition(const Threads& threads, Index rows, Index column_blocks, Index depth)
    : rows(rows), column_blocks(column_blocks) {
  // Weights of this many elements stay in a core's cache, so that blocks of rows can be short and pass all of them.
  constexpr Index kCachedWeights = 48 << 10;
  // Multiply-adds: a few microseconds.
  constexpr double kWorthATask = 1 << 17;
  const Index weights = column_blocks * kBlockColumns * depth, tiles = ceil_div(rows, kTileRows);
  const double work = static_cast<double>(std::max(rows, kTileRows)) * static_cast<double>(weights);
  const Index most = threads.count() == 1 ? 1 : threads.count() * 16;
  wanted_ = static_cast<Index>(std::clamp(work / kWorthATask, 1.0, static_cast<double>(most)));
  if (weights <= kCachedWeights) {
    row_blocks = std::max(ceil_div(rows, kMaxRows), std::min(wanted_, ceil_div(tiles, 2)));
    column_runs = std::min(column_blocks, wanted_ / row_blocks + (wanted_ < row_blocks ? 1 : 0));
    return;
  }
  row_blocks = ceil_div(rows, kMaxRows);
  // Each block of rows reads the weights again, so they are cut further only to keep every thread busy.
  const Index enough = std::min(wanted_, threads.count() * 3);
  row_blocks = std::max(row_blocks, std::min(ceil_div(enough, column_blocks), ceil_div(tiles, 4)));
  column_runs = std::min(column_blocks, ceil_div(wanted_, row_blocks));
}

Partition::Task Partition::task(Index number, Index lanes, Index last_pieces) const {
  const Index whole_tasks = row_blocks * column_runs, tasks = whole_tasks + lanes * (last_pieces - 1);
  Index lane = 0;
  while (Threads::share(tasks, lanes, lane + 1) <= number) lane++;
  const Index uncut = number - lane * (last_pieces - 1), last = Threads::share(whole_tasks, lanes, lane + 1) - 1;
  const Index block = std::min(uncut, last) / column_runs, run = std::min(uncut, last) % column_runs;
  const Index pieces = uncut < last ? 1 : last_pieces, piece = std::max<Index>(uncut - last, 0);
  const Index tiles = ceil_div(rows, kTileRows), first = Threads::share(tiles, row_blocks, block);
  const Index height = Threads::share(tiles, row_blocks, block + 1) - first;
  const Index begin = (first + Threads::share(height, pieces, piece)) * kTileRows;
  const Index end = std::min((first + Threads::share(height, pieces, piece + 1)) * kTileRows, rows);
  return {begin, end - begin, Threads::share(column_blocks, column_runs, run),
          Threads::share(column_blocks, column_runs, run + 1)};
}

}  // namespace eaves
