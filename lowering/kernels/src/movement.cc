// Kernels that only move elements.
#include "simd.h"
#include "view.h"

namespace eaves {
namespace {

void copy_run(const float* from, Index count, float* to) {
  each_vector(count, [&](Index i, auto lanes) EAVES_LAMBDA { store(to + i, load(from + i, lanes), lanes); });
}

}  // namespace

// From one view to another, in which the columns are adjacent. In the first, the rows or the columns are.
void copy(Call& call) {
  constexpr Index kPiece = 64;
  const Stack stack(call);
  const Index rows = call.size(1), columns = call.size(1);
  const View from(call, stack, rows, columns, call.next_input());
  const float* input = call.input(call.next_input().count);
  const View to = View::of_result(call, stack, rows, columns);
  float* result = call.output(product({stack.count(), rows, columns}));
  const bool transposes = from.row_stride == 1 && from.column_stride != 1;
  // Pieces of a matrix that fit in the first cache: whole rows where they can be.
  const Index width = std::min(columns, transposes ? kPiece * kPiece / std::min(rows, kPiece) : kPiece * kPiece);
  const Index height = std::min(rows, transposes ? round_up(kPiece * kPiece / width, kLanes) : kPiece * kPiece / width);
  const Index down = ceil_div(rows, height), across = ceil_div(columns, width);
  call.threads().in_runs(stack.count() * down * across, height * width, [&](Index begin, Index end) {
    for (Index piece = begin; piece < end; piece++) {
      const Index matrix = piece / across / down, top = piece / across % down * height, left = piece % across * width;
      const Index row_count = std::min(height, rows - top), column_count = std::min(width, columns - left);
      const float* source = input + from.start(matrix) + top * from.row_stride + left * from.column_stride;
      float* target = result + to.start(matrix) + top * to.row_stride + left;
      if (transposes) {
        for (Index i = 0; i < row_count; i += kLanes) {
          for (Index j = 0; j < column_count; j += kLanes) {
            const Index count = std::min<Index>(kLanes, column_count - j);
            transpose(source + j * from.column_stride + i, from.column_stride, count,
                      std::min<Index>(kLanes, row_count - i), target + i * to.row_stride + j, to.row_stride, count);
          }
        }
        continue;
      }
      for (Index i = 0; i < row_count; i++, source += from.row_stride, target += to.row_stride) {
        if (from.column_stride == 1) {
          copy_run(source, column_count, target);
        } else {
          for (Index j = 0; j < column_count; j++) target[j] = source[j * from.column_stride];
        }
      }
    }
  });
}

// Matrices of one height, side by side.
void concat(Call& call) {
  constexpr Index kPiece = 4096;
  struct Part {
    const float* data;
    Index start, columns;
  };
  const Index rows = call.size(1);
  std::vector<Part> parts;
  Index columns = 0;
  for (Index left = call.size(1); left > 0; left--) {
    const Index own = call.size();
    parts.push_back({call.input(product({rows, own})), columns, own});
    columns += own;
  }
  float* result = call.output(product({rows, columns}));
  const Index pieces = ceil_div(columns, kPiece), height = std::max<Index>(kPiece / columns, 1);
  call.threads().in_runs(ceil_div(rows, height) * pieces, kPiece, [&](Index begin, Index end) {
    for (Index piece = begin; piece < end; piece++) {
      const Index top = piece / pieces * height, bottom = std::min(top + height, rows), left = piece % pieces * kPiece;
      for (const Part part : parts) {
        const Index first = std::max(left, part.start), last = std::min(left + kPiece, part.start + part.columns);
        const Index stride = columns;
        for (Index row = top; first < last && row < bottom; row++) {
          const float* from = part.data + row * part.columns + first - part.start;
          float* to = result + row * stride + first;
          if (last - first == 1) {
            *to = *from;
          } else {
            copy_run(from, last - first, to);
          }
        }
      }
    }
  });
}

}  // namespace eaves
