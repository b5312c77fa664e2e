// Where the rows of a padded tensor lie. A kernel numbers only the true ones, and skips the padding between them.
#pragma once

#include <array>

#include "call.h"

namespace eaves {

class Spacing {
 public:
  // Of `room` places along an axis, the first `size` count.
  struct Axis {
    Index size = 1, room = 1;
  };

  Spacing() = default;
  // The axes that follow the batch, the outermost first.
  explicit Spacing(const std::array<Axis, 3>& axes) : axes_(axes) {
    for (const Axis& axis : axes) {
      require(axis.size <= axis.room, "an axis has too little room");
      has_gaps_ = has_gaps_ || axis.size < axis.room;
    }
  }

  static Spacing read(Call& call) {
    std::array<Axis, 3> axes;
    for (Axis& axis : axes) axis = call.is_partial() ? Axis{call.size(1), call.size(1)} : Axis{};
    return Spacing(axes);
  }

  [[nodiscard]] bool has_gaps() const { return has_gaps_; }
  // The true rows of one item of the batch, and all its rows.
  [[nodiscard]] Index size() const { return product({axes_[0].size, axes_[1].size, axes_[2].size}); }
  [[nodiscard]] Index room() const { return product({axes_[0].room, axes_[1].room, axes_[2].room}); }

  [[nodiscard]] Index place(Index row) const {
    if (!has_gaps_) return row;
    const auto& [z, y, x] = axes_;
    const Index line = row / x.size, plane = line / y.size;
    return ((plane / z.size * z.room + plane % z.size) * y.room + line % y.size) * x.room + row % x.size;
  }

  // How many rows lie side by side from this one on, where there are gaps.
  [[nodiscard]] Index run_from(Index row) const { return axes_[2].size - row % axes_[2].size; }

 private:
  std::array<Axis, 3> axes_;
  bool has_gaps_ = false;
};

}  // namespace eaves
