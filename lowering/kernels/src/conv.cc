// A grouped convolution as a matmul whose rows are patches, read where they lie. A matmul is one with a single tap.
#include "gemm.h"
#include "window.h"

namespace eaves {
namespace {

// With fewer channels a tap is too short a run, and a whole line of taps is read as one.
constexpr Index kFewChannels = 32;

class Patches {
 public:
  Patches(const Windows& windows, const float* image, Index groups, Index first, Index count)
      : by_line_(groups == 1 && windows.x.dilation == 1 && windows.channels < kFewChannels),
        length_(by_line_ ? windows.x.size * windows.channels : windows.channels / groups),
        segments_(by_line_ ? windows.z.size * windows.y.size : windows.taps()),
        table_(segments_ * count),
        zeros_(by_line_ ? length_ : windows.channels, 0),
        borders_(by_line_ ? segments_ * count * length_ : 0),
        count_(count) {
    const Sweep x = windows.x;
    const Index channels = windows.channels, length = length_;
    const float* const zeros = zeros_.data();
    float* border = borders_.data();
    windows.each_run(first, count, [&](const Windows::Run run) {
      const Index width = by_line_ ? x.size : 1;
      for (Index tap = 0; tap < x.size; tap += width) {
        const float** starts =
            &table_[(by_line_ ? run.taps_number : run.taps_number * x.size + tap) * count + run.first_row];
        const Index first_place = x.place(run.first_position, tap);
        const auto [begin, end] = windows.interior(run, tap, width, [&](Index i, Index first_tap, Index taps) {
          starts[i] = taps == 0 ? zeros : border;
          if (taps == 0) return;
          std::fill_n(border, length, 0);
          std::copy_n(image + run.line + (first_place + i * x.stride + first_tap) * channels, taps * channels,
                      border + first_tap * channels);
          border += length;
        });
        for (Index i = begin; i < end; i++) starts[i] = image + (run.line + (first_place + i * x.stride) * channels);
      }
    });
  }

  [[nodiscard]] Rows of_group(Index group) const {
    return {count_, length_, nullptr, 0, table_.data(), segments_, group * length_};
  }

 private:
  bool by_line_;
  Index length_, segments_;
  Scratch<const float*> table_;
  Scratch<> zeros_, borders_;
  Index count_;
};

}  // namespace

void conv(Call& call) {
  const Windows windows = Windows::read(call);
  const Index groups = call.size(1), columns = call.size(1), channels = windows.channels / groups;
  require(channels * groups == windows.channels, "the groups do not divide the channels");
  const Index depth = product({windows.taps(), channels});
  const float* image = call.input(windows.elements());
  const Panels weights = Panels::read(call, groups, depth, columns);
  const Sink sink = Sink::result(call, windows.count(), product({groups, columns}));
  const Index panels = ceil_div(columns, kPanel), blocks = ceil_div(columns, kBlockColumns);

  const Partition partition(call.threads(), windows.count(), groups * blocks, depth);
  partition.each(call.threads(), [&](Index first, Index count, Index block, Index end) {
    const auto multiply = [&](const auto& rows_of) {
      while (block < end) {
        const Index group = block / blocks, column = block % blocks * kBlockColumns;
        const Index width = std::min((end - block) * kBlockColumns, columns - column);
        gemm(rows_of(group), weights.from_panel(group * panels + column / kPanel), width,
             sink.at(first, group * columns + column));
        block += ceil_div(width, kBlockColumns);
      }
    };
    if (windows.is_pointwise()) {
      multiply([&](Index group) {
        return Rows{count, channels, image + first * windows.channels + group * channels, windows.channels};
      });
    } else {
      const Patches patches(windows, image, groups, first, count);
      multiply([&](Index group) { return patches.of_group(group); });
    }
  });
}

// Columns of packed weights, as rows: an embedding that is tied to a matmul's weights.
void gather(Call& call) {
  const Index count = call.size(1), depth = call.size(1), columns = call.size(1);
  const Panels weights = Panels::read(call, 1, depth, columns);
  const auto* indices = call.input<int32_t>(count, DType::kInt32);
  float* result = call.output(product({count, depth}));
  call.threads().in_runs(count, depth * kPanel, [&](Index begin, Index end) {
    const Scratch<> panel(depth * kPanel);
    for (Index row = begin; row < end; row++) {
      const Index column = std::clamp<Index>(indices[row] < 0 ? indices[row] + columns : indices[row], 0, columns - 1);
      weights.from_panel(column / kPanel).widen(depth, panel.data());
      for (Index k = 0; k < depth; k++) result[row * depth + k] = panel[k * kPanel + column % kPanel];
    }
  });
}

}  // namespace eaves
