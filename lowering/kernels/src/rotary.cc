// The rotary embedding of each row: x * cos + (x's halves swapped) * sin.
#include "simd.h"
#include "view.h"

namespace eaves {

void rotary(Call& call) {
  struct Operand {
    View view;
    const float* data;
  };
  const Stack stack(call);
  const Index rows = call.size(1), half = call.size(1);
  const float sign = call.flag() ? -1 : 1;
  const auto read_operand = [&] {
    const Operand x{View(call, stack, rows, 2 * half, call.next_input()), call.input(call.next_input().count)};
    require(x.view.column_stride == 1, "the elements of a row must be adjacent");
    return x;
  };
  const Operand input = read_operand(), cosines = read_operand(), sines = read_operand();
  float* result = call.output(product({stack.count(), rows, 2 * half}));
  const View written = View::of_result(call, stack, rows, 2 * half);
  call.threads().in_runs(stack.count() * rows, 2 * half, [&](Index begin, Index end) {
    for (Index number = begin; number < end;) {
      const Index matrix = number / rows, first = number % rows;
      const auto start = [&](const Operand& x) { return x.data + x.view.start(matrix); };
      const float *xs = start(input), *cs = start(cosines), *ss = start(sines);
      float* ys = result + written.start(matrix);
      for (Index row = first; row < rows && number < end; row++, number++) {
        const float* x = xs + row * input.view.row_stride;
        const float *c = cs + row * cosines.view.row_stride, *s = ss + row * sines.view.row_stride;
        float* y = ys + row * written.row_stride;
        each_vector(half, [=](Index i, auto lanes) EAVES_LAMBDA {
          const Vec low = load(x + i, lanes), high = load(x + half + i, lanes);
          store(y + i, low * load(c + i, lanes) + sign * high * load(s + i, lanes), lanes);
          store(y + half + i, high * load(c + half + i, lanes) + low * load(s + half + i, lanes), lanes);
        });
      }
    }
  });
}

}  // namespace eaves
