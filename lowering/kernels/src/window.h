// Windows that slide over a channels-last image of three spatial axes. Images of fewer have leading axes of size 1.
#pragma once

#include <utility>

#include "call.h"
#include "spacing.h"

namespace eaves {

struct Sweep {
  Index length, positions, size, stride, low, dilation;
  // With their padding, in a partial call.
  Index length_room, positions_room;

  static Sweep read(Call& call) {
    constexpr Index kLimit = Index{1} << 30;  // A sum of two products of two still fits.
    // No image is empty, as its buffer would then set no bound to its other sizes.
    const Index length = call.size(call.is_partial() ? 0 : 1, kLimit), positions = call.size(1, kLimit);
    Sweep sweep{
        length, positions, call.size(1, kLimit), call.size(1, kLimit), call.size(0, kLimit), call.size(1, kLimit),
        length, positions};
    if (call.is_partial()) {
      sweep.length_room = call.size(std::max<Index>(length, 1), kLimit);
      sweep.positions_room = call.size(positions, kLimit);
    }
    return sweep;
  }

  // Where a tap of a window lies in the image, or in its padding.
  [[nodiscard]] Index place(Index position, Index tap) const { return position * stride + tap * dilation - low; }
  [[nodiscard]] bool inside(Index place) const { return place >= 0 && place < length; }
  [[nodiscard]] bool is_pointwise() const { return size == 1 && stride == 1 && low == 0 && positions == length; }

  // The taps of a window that lie in the image.
  [[nodiscard]] Index first_tap(Index position) const { return taps_before(position, 0); }
  [[nodiscard]] Index end_tap(Index position) const { return taps_before(position, length); }

 private:
  [[nodiscard]] Index taps_before(Index position, Index limit) const {
    const Index distance = std::max<Index>(limit - place(position, 0), 0);
    return std::min(dilation == 1 ? distance : ceil_div(distance, dilation), size);
  }
};

struct Windows {
  Index batch;
  Sweep z, y, x;
  Index channels;
  // Of the result.
  Spacing spacing{
      {{{z.positions, z.positions_room}, {y.positions, y.positions_room}, {x.positions, x.positions_room}}}};

  static Windows read(Call& call) {
    return {call.size(1), Sweep::read(call), Sweep::read(call), Sweep::read(call), call.size(1)};
  }

  [[nodiscard]] Index elements() const {
    return product({batch, z.length_room, y.length_room, x.length_room, channels});
  }
  [[nodiscard]] Index count() const { return product({batch, z.positions, y.positions, x.positions}); }
  // Of the result, with its padding.
  [[nodiscard]] Index rows() const { return product({batch, spacing.room()}); }
  [[nodiscard]] Index taps() const { return product({z.size, y.size, x.size}); }
  [[nodiscard]] bool is_pointwise() const { return z.is_pointwise() && y.is_pointwise() && x.is_pointwise(); }
  [[nodiscard]] bool has_gaps() const {
    return z.length < z.length_room || y.length < y.length_room || x.length < x.length_room;
  }
  [[nodiscard]] bool is_flat() const { return z.is_pointwise() && z.length_room == 1; }

  struct Position {
    Index image, z, y, x;
  };

  [[nodiscard]] Position position(Index number) const {
    const Index line = number / x.positions, plane = line / y.positions;
    return {plane / z.positions, plane % z.positions, line % y.positions, number % x.positions};
  }

  void advance(Position& at) const {
    if (++at.x < x.positions) return;
    at.x = 0;
    if (++at.y < y.positions) return;
    at.y = 0;
    if (++at.z < z.positions) return;
    at.z = 0;
    at.image++;
  }

  // Where the line of the image starts that these taps of a window see, or -1 if it is padding.
  [[nodiscard]] Index line(const Position& at, Index z_tap, Index y_tap) const {
    const Index depth = z.place(at.z, z_tap), height = y.place(at.y, y_tap);
    if (!z.inside(depth) || !y.inside(height)) return -1;
    return ((at.image * z.length_room + depth) * y.length_room + height) * x.length_room * channels;
  }

  // Neighbouring windows of one line of the result, and the line of the image that one line of their taps sees.
  struct Run {
    Index first_row, rows, first_position, taps_number, line;
  };

  // The rows of a run in which `width` neighbouring taps from `tap` on all lie in the image. For each of the other
  // rows it calls `border(row, first_tap, taps)` with those that do.
  template <class Border>
  [[nodiscard]] std::pair<Index, Index> interior(const Run& run, Index tap, Index width, const Border& border) const {
    const auto at_border = [&](Index row) {
      const Index place = x.place(run.first_position + row, tap), first = std::max<Index>(place, 0);
      const Index taps = run.line < 0 ? 0 : std::max<Index>(std::min(place + width, x.length) - first, 0);
      if (taps < width) border(row, first - place, taps);
      return taps < width;
    };
    Index begin = 0, end = run.rows;
    while (begin < end && at_border(begin)) begin++;
    while (begin < end && at_border(end - 1)) end--;
    return {begin, end};
  }

  // Calls `body(run)` for runs that cover each line of taps of `rows` windows from number `first` on.
  template <class Body>
  void each_run(Index first, Index rows, const Body& body) const {
    Position at = position(first);
    for (Index row = 0; row < rows; advance(at)) {
      const Index count = std::min(rows - row, x.positions - at.x);
      for (Index z_tap = 0, number = 0; z_tap < z.size; z_tap++) {
        for (Index y_tap = 0; y_tap < y.size; y_tap++) body(Run{row, count, at.x, number++, line(at, z_tap, y_tap)});
      }
      row += count;
      at.x += count - 1;
    }
  }
};

}  // namespace eaves
