// The matmul inside every other kernel: one micro-kernel, and the blocking around it. It runs on one thread.
#pragma once

#include "epilogue.h"

namespace eaves {

// Weights lie in panels of this many columns, whatever the vector width, so that a bundle runs on any processor.
constexpr Index kPanel = 16;
// The columns that are multiplied together, while their weights are in cache.
constexpr Index kBlockColumns = 4 * kPanel;
constexpr Index kTileRows = 6;

// A right operand as (panel, depth, kPanel), padded with zeros.
struct Panels {
  const std::byte* data = nullptr;
  DType dtype = DType::kFloat32;
  Index depth = 0;

  // `count` matrices, one after the other, in float32, float16 or bfloat16.
  static Panels read(Call& call, Index count, Index depth, Index columns);
  static Panels of(const float* data, Index depth) {
    return {reinterpret_cast<const std::byte*>(data), DType::kFloat32, depth};
  }

  [[nodiscard]] Index row_bytes() const { return kPanel * (dtype == DType::kFloat32 ? 4 : 2); }
  [[nodiscard]] Index panel_bytes() const { return depth * row_bytes(); }
  [[nodiscard]] Panels from_panel(Index panel) const { return {data + panel * panel_bytes(), dtype, depth}; }
  [[nodiscard]] Panels from_row(Index row) const { return {data + row * row_bytes(), dtype, depth}; }
  // Some rows of one panel, in float32.
  void widen(Index rows, float* to) const;
};

// A left operand. A row is `segments` runs of `length` elements, which is how a patch is read where it lies.
struct Rows {
  Index count;
  Index length;
  const float* first = nullptr;
  Index stride = 0;
  // In place of those two: the start of each run, as (segment, row), to which `offset` is added.
  const float* const* table = nullptr;
  Index segments = 1;
  Index offset = 0;
};

// sink = a b, over the first `columns` of b.
void gemm(const Rows& a, const Panels& b, Index columns, const Sink& sink);

// The same into scratch memory, whose rows have room for whole panels. Whole vectors are written. With `add`, it is
// added to what is there.
void gemm(const Rows& a, const Panels& b, Index columns, float* c, Index c_stride, bool add = false);

// How a matmul is cut into tasks: blocks of rows, by runs of blocks of columns.
struct Partition {
  Index rows, row_blocks, column_blocks, column_runs;

  Partition(const Threads& threads, Index rows, Index column_blocks, Index depth);

  // Calls `body(first_row, row_count, first_block, end_block)` for each task.
  template <class Body>
  void each(const Threads& threads, const Body& body) const {
    const Index tasks = row_blocks * column_runs, lanes = std::min(threads.count(), tasks);
    // Where tasks are few and long, each thread's last one is cut by rows, so that an idle thread can take a piece.
    const Index pieces = wanted_ < 2 * tasks ? 1 : std::clamp<Index>(ceil_div(rows, kTileRows) / row_blocks / 2, 1, 4);
    threads.each(tasks + lanes * (pieces - 1), [&](Index number) {
      const Task task = this->task(number, lanes, pieces);
      body(task.first_row, task.rows, task.first_block, task.end_block);
    });
  }

 private:
  struct Task {
    Index first_row, rows, first_block, end_block;
  };

  [[nodiscard]] Task task(Index number, Index lanes, Index last_pieces) const;

  Index wanted_;
};

}  // namespace eaves
