// All the steps of an LSTM or a GRU. Each thread keeps its own hidden units, and so its own part of the weights.
#include "gemm.h"

namespace eaves {
namespace {

// In the order of CELLS in tensor_ir/ops/kernels/recurrent.py.
enum class Cell { kLstm, kGru, kGruLinearBeforeReset, kLast = kGruLinearBeforeReset };

EAVES_INLINE Vec tanh(Vec x) {
  // Near zero the quotient would lose its digits.
  const Vec square = x * x;
  const Vec series = x + x * square * ((square * (-17.F / 315) + 2.F / 15) * square - 1.F / 3);
  return square < 0.04F ? series : 1.F - 2.F / (1.F + exp2(x * (2 * kLog2E)));
}

class Recurrence {
 public:
  explicit Recurrence(Call& call)
      : cell_(call.choice<Cell>()),
        steps_(call.size(1)),
        batch_(call.size(1)),
        units_(call.size(1)),
        gates_(cell_ == Cell::kLstm ? 4 : 3),
        state_size_(product({batch_, units_})),
        padded_(round_up(units_, kPanel)),
        inputs_(call.input(product({steps_, state_size_, gates_}))),
        weights_(Panels::read(call, gates_, units_, units_)),
        bias_(call.input(gates_ * units_)),
        first_(call.input(state_size_)),
        result_(call.output((steps_ + (cell_ == Cell::kLstm ? 2 : 1)) * state_size_)),
        sums_(batch_ * gates_ * padded_),
        reset_(cell_ == Cell::kGru ? state_size_ : 0) {
    if (cell_ == Cell::kLstm) std::copy_n(call.input(state_size_), state_size_, memory());
  }

  void run(const Threads& threads) const {
    // Multiply-adds that outweigh the threads' meeting after each step.
    constexpr Index kWorthAThread = 1 << 17;
    const Index panels = padded_ / kPanel;
    const Index work = std::min(std::max<Index>(batch_, 2), kWorthAThread) * std::min(units_ * units_, kWorthAThread);
    const Index parts = std::clamp<Index>(work * gates_ / kWorthAThread, 1, std::min(threads.count(), panels));
    const auto each_part = [&](const auto& body) {
      threads.each(parts, [&](Index part) {
        const Index begin = Threads::share(panels, parts, part) * kPanel;
        body(begin, std::min(Threads::share(panels, parts, part + 1) * kPanel, units_) - begin);
      });
    };
    const float* hidden = first_;
    for (Index step = 0; step < steps_; step++) {
      if (cell_ == Cell::kGru) each_part([&](Index unit, Index count) { reset(step, hidden, unit, count); });
      each_part([&](Index unit, Index count) { advance(step, hidden, unit, count); });
      hidden = result_ + step * state_size_;
    }
    std::copy_n(hidden, state_size_, result_ + steps_ * state_size_);
  }

 private:
  [[nodiscard]] float* memory() const { return result_ + (steps_ + 1) * state_size_; }

  void multiply(const float* state, Index first_gate, Index end_gate, Index unit, Index count) const {
    for (Index gate = first_gate; gate < end_gate; gate++) {
      const Index column = gate * padded_ + unit;
      gemm({batch_, units_, state, units_}, weights_.from_panel(column / kPanel), count, &sums_[column],
           gates_ * padded_);
    }
  }

  // Calls `body(place in a state, lanes, input, recurrent)`. The last two give a gate's two terms.
  template <class Body>
  EAVES_INLINE void each_unit(Index step, Index unit, Index count, Body body) const {
    for (Index row = 0; row < batch_; row++) {
      const float* inputs = inputs_ + (step * batch_ + row) * gates_ * units_ + unit;
      const float* sums = &sums_[row * gates_ * padded_ + unit];
      each_vector(count, [&](Index i, auto lanes) EAVES_LAMBDA {
        const auto input = [&](Index gate) EAVES_LAMBDA { return load(inputs + gate * units_ + i, lanes); };
        const auto recurrent = [&](Index gate) EAVES_LAMBDA {
          return load(sums + gate * padded_ + i) + load(bias_ + gate * units_ + unit + i, lanes);
        };
        body(row * units_ + unit + i, lanes, input, recurrent);
      });
    }
  }

  // The plain GRU multiplies the state once more after it has been reset.
  void reset(Index step, const float* hidden, Index unit, Index count) const {
    multiply(hidden, 0, 2, unit, count);
    each_unit(step, unit, count, [&](Index at, auto lanes, auto input, auto recurrent) EAVES_LAMBDA {
      store(&reset_[at], sigmoid(input(1) + recurrent(1)) * load(hidden + at, lanes), lanes);
    });
  }

  void advance(Index step, const float* hidden, Index unit, Index count) const {
    float* next = result_ + step * state_size_;
    const bool was_reset = cell_ == Cell::kGru;
    multiply(was_reset ? reset_.data() : hidden, was_reset ? 2 : 0, gates_, unit, count);
    each_unit(step, unit, count, [&](Index at, auto lanes, auto input, auto recurrent) EAVES_LAMBDA {
      const auto gate = [&](Index number) EAVES_LAMBDA { return sigmoid(input(number) + recurrent(number)); };
      if (cell_ == Cell::kLstm) {
        const Vec kept = gate(2) * load(memory() + at, lanes) + gate(0) * tanh(input(3) + recurrent(3));
        store(memory() + at, kept, lanes);
        store(next + at, gate(1) * tanh(kept), lanes);
      } else {
        const Vec update = gate(0), proposed = tanh(input(2) + (was_reset ? recurrent(2) : gate(1) * recurrent(2)));
        store(next + at, (1.F - update) * proposed + update * load(hidden + at, lanes), lanes);
      }
    });
  }

  Cell cell_;
  Index steps_, batch_, units_, gates_, state_size_, padded_;
  const float* inputs_;
  Panels weights_;
  const float *bias_, *first_;
  float* result_;
  Scratch<> sums_, reset_;
};

}  // namespace

void recurrent(Call& call) { Recurrence(call).run(call.threads()); }

}  // namespace eaves
