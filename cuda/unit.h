// What one step does to one unit of one sequence, with every option. All tiers run this code, and
// differ only in where they keep the state and how they multiply it by the recurrent weights.
//
// A unit has a cell side and an output side. One thread has both, unless a projection lies between.
// Loads (`fetch`) and stores (`write`) are apart from the arithmetic, so that a time loop can do
// them while it waits for other blocks.
#pragma once

#include "cuda/device.h"
#include "cuda/layer.h"

namespace fl::cuda {

struct Place {
  int direction, row, unit;
};

// The place of an element of a dense [directions, batch, units] array.
FL_DEVICE Place place_of(int64_t index, const Layer& layer, int units) {
  const int64_t sequence = index / units;
  const int direction = sequence >= layer.batch;
  return {direction, static_cast<int>(sequence - direction * layer.batch),
          static_cast<int>(index - sequence * units)};
}

template <class T, class AnyLayer>
class Unit {
 public:
  using Number = Real<T>;
  using Equations = Cell<ScalarMath<Number>>;

  FL_DEVICE Unit(const AnyLayer& layer, Place at) : layer_(layer), at_(at) {}

  FL_DEVICE int time_of(int step) const { return layer_.time_of(step, at_.direction); }
  FL_DEVICE Mark mark(int t) const { return layer_.marks(t, at_.row); }

  // The value of the mask on h where it enters the gates.
  FL_DEVICE Number recurrent_scale() const {
    const Rate& rate = layer_.dropout.recurrent;
    if (!rate) return 1;
    return is_dropped(rate, key(Purpose::kRecurrent, 0), at_.unit) ? 0 : Number(rate.scale);
  }

 protected:
  FL_DEVICE bool reversed() const { return layer_.reversed(at_.direction); }
  FL_DEVICE bool starts_reset() const { return !reversed() && mark(0).bits & Mark::kReset; }
  FL_DEVICE const Record& record() const { return layer_.records[at_.direction]; }
  FL_DEVICE int column_in_y() const { return at_.direction * layer_.output + at_.unit; }

  // This unit's element of a matrix that has a row of `width` for every token.
  template <class Element>
  FL_DEVICE Element* at_token(void* matrix, int t, int width) const {
    return static_cast<Element*>(matrix) + (layer_.token(t, at_.row) * width + at_.unit);
  }

  FL_DEVICE Gates<Number> load_gates(int t) const {
    const int hidden = layer_.hidden;
    const Number* z = at_token<Number>(record().gates, t, kGates * hidden);
    return {z[0], z[hidden], z[2 * hidden], z[3 * hidden]};
  }

  template <class Element>
  FL_DEVICE void store_gates(Element* z, Gates<Number> gates) const {
    const int hidden = layer_.hidden;
    z[0] = narrow<Element>(gates.i);
    z[hidden] = narrow<Element>(gates.f);
    z[2 * hidden] = narrow<Element>(gates.g);
    z[3 * hidden] = narrow<Element>(gates.o);
  }

  // The share of its previous value that zoneout has this unit keep.
  FL_DEVICE Number held(Purpose purpose, int t) const {
    const Dropout& dropout = layer_.dropout;
    if (!dropout.zoneout) return 0;
    if (!dropout.training) return Number(dropout.zoneout.p);
    return is_dropped(dropout.zoneout, key(purpose, dropout.step_offset + t), at_.unit);
  }

  const AnyLayer& layer_;
  const Place at_;

 private:
  FL_DEVICE uint64_t key(Purpose purpose, uint64_t counter) const {
    return layer_.mask_key(purpose, layer_.cell(at_.direction), at_.row, counter);
  }
};

template <class Number>
FL_DEVICE Gates<Number> operator+(Gates<Number> a, Gates<Number> b) {
  return {a.i + b.i, a.f + b.f, a.g + b.g, a.o + b.o};
}

template <class T>
class ForwardUnit : public Unit<T, ForwardLayer> {
  using Base = Unit<T, ForwardLayer>;
  using Base::at_;
  using Base::layer_;

 public:
  using typename Base::Equations;
  using typename Base::Number;

  struct Fetched {
    Gates<Number> product;
    Mark mark;
  };

  struct CellStep {
    Gates<Number> gates;
    Number c_before, c;
    Number fresh;  // The cell's output, before any projection and zoneout.
  };

  struct OutputStep {
    T h_before, y;
  };

  FL_DEVICE ForwardUnit(const ForwardLayer& layer, Place at) : Base(layer, at) {}

  // The cell side.

  FL_DEVICE Gates<Number> biases() const {
    const auto sum = [&](int gate) {
      const int index = gate * layer_.hidden + at_.unit;
      const Array &b_ih = layer_.b_ih[at_.direction], &b_hh = layer_.b_hh[at_.direction];
      return (b_ih ? widen(b_ih.at<T>(index)) : 0) + (b_hh ? widen(b_hh.at<T>(index)) : 0);
    };
    return {sum(0), sum(1), sum(2), sum(3)};
  }

  FL_DEVICE Number begin_c() const { return initial<Number>(layer_.c_initial); }
  FL_DEVICE void end_c(Number c) const { finish<Number>(layer_.c_final, c); }
  FL_DEVICE Fetched fetch(int t) const { return {this->load_gates(t), this->mark(t)}; }

  // Advances `c` from the gates' pre-activations.
  FL_DEVICE CellStep advance_c(int t, Mark mark, Gates<Number> z, Number& c) const {
    const auto cell = activate(z, c);
    CellStep step{cell.gates, c, 0, cell.h};
    if (mark.active()) step.c = c = blend(this->held(Purpose::kZoneoutC, t), c, cell.c);
    if (mark.resets_after(this->reversed())) c = 0;
    return step;
  }

  FL_DEVICE void write(int t, const CellStep& step) const {
    const int hidden = layer_.hidden;
    if (const Record& record = this->record(); record.c_before) {
      this->store_gates(this->template at_token<Number>(record.gates, t, kGates * hidden),
                        step.gates);
      *this->template at_token<Number>(record.c_before, t, hidden) = step.c_before;
    }
    if (const Array& cells = layer_.cells[at_.direction])
      cells.at<Number>(t, at_.row, at_.unit) = step.c;
  }

  // The output side. h is rounded to T at every step, so that chunks add up to the whole.

  FL_DEVICE Number initial_h() const { return initial<T>(layer_.h_initial); }

  FL_DEVICE Number begin_h() const {
    if (layer_.last_only) layer_.y.template at<T>(0, at_.row, this->column_in_y()) = T{};
    return initial_h();
  }

  FL_DEVICE void end_h(Number h) const { finish<T>(layer_.h_final, h); }

  // What the recurrent weights multiply. `scale` is recurrent_scale().
  static FL_DEVICE T operand(Number h, Number scale) { return narrow<T>(masked(h, scale)); }

  FL_DEVICE OutputStep advance_h(int t, Mark mark, Number fresh, Number scale, Number& h) const {
    OutputStep step{};
    if (mark.active()) {
      step = {operand(h, scale), narrow<T>(blend(this->held(Purpose::kZoneoutH, t), h, fresh))};
      h = widen(step.y);
    }
    if (mark.resets_after(this->reversed())) h = 0;
    return step;
  }

  FL_DEVICE void write(int t, Mark mark, OutputStep step) const {
    if (void* const h_before = this->record().h_before)
      *this->template at_token<T>(h_before, t, layer_.output) = step.h_before;
    if (layer_.y && (mark.active() || !layer_.last_only))
      layer_.y.template at<T>(t, at_.row, this->column_in_y()) = step.y;
  }

 private:
  static FL_DEVICE Number blend(Number held, Number before, Number fresh) {
    return held == 0 ? fresh : held * before + (1 - held) * fresh;
  }

  FL_DEVICE typename Equations::Step activate(Gates<Number> z, Number c) const {
    const Array& weights = layer_.peepholes[at_.direction];
    const Variant& variant = layer_.variant;
    if (!weights && variant.clip == 0 && !variant.coupled) return Equations::forward(z, c);
    if (!weights) return Equations::forward(z, c, variant);
    const typename Equations::Peepholes peepholes{widen(weights.at<T>(0, at_.unit)),
                                                  widen(weights.at<T>(1, at_.unit)),
                                                  widen(weights.at<T>(2, at_.unit))};
    return Equations::forward(z, c, variant, &peepholes);
  }

  template <class Element>
  FL_DEVICE Number initial(const Array& state) const {
    if (this->mark(0).bad()) return not_a_number();
    if (!state || this->starts_reset()) return 0;
    return widen(state.at<Element>(at_.direction, layer_.stream(at_.row), at_.unit));
  }

  // A bad row's slot may be out of range, or another row's.
  template <class Element>
  FL_DEVICE void finish(const Array& state, Number value) const {
    if (state && !(layer_.slots && this->mark(0).bad()))
      state.at<Element>(at_.direction, layer_.stream(at_.row), at_.unit) = narrow<Element>(value);
  }
};

// Each `retreat` undoes an `advance`: it takes the gradient of the state after a step to that of
// the state before it, less the part that goes through the recurrent weights.
template <class T>
class BackwardUnit : public Unit<T, BackwardLayer> {
  using Base = Unit<T, BackwardLayer>;
  using Base::at_;
  using Base::layer_;

 public:
  using typename Base::Equations;
  using typename Base::Number;

  struct OutputCarry {
    Number dh;
    bool takes_dy;  // With `last_only`, until the last active step has had it.
  };

  struct CellCarry {
    Number dc;
    Gates<Number> dbiases;
  };

  struct Fetched {
    Gates<Number> gates;
    Number c_before, dcell;
  };

  FL_DEVICE BackwardUnit(const BackwardLayer& layer, Place at) : Base(layer, at) {}

  // The output side.

  FL_DEVICE OutputCarry begin_h() const { return {upstream<T>(layer_.dh_final), true}; }
  FL_DEVICE void end_h(OutputCarry carry) const { finish<T>(layer_.dh_initial, carry.dh); }

  FL_DEVICE T fetch_dy(int t) const {
    return layer_.dy ? layer_.dy.template at<T>(t, at_.row, this->column_in_y()) : T{};
  }

  // Returns the gradient of the step's fresh output.
  FL_DEVICE Number retreat_h(int t, Mark mark, T dy, OutputCarry& carry) const {
    if (mark.resets_after(this->reversed())) carry.dh = 0;
    if (!mark.active()) return 0;
    const Number dh = carry.takes_dy ? carry.dh + widen(dy) : carry.dh;
    const Number held = this->held(Purpose::kZoneoutH, t);
    carry = {masked(dh, held), !layer_.last_only};
    return masked(dh, 1 - held);
  }

  // The cell side.

  FL_DEVICE CellCarry begin_c() const { return {upstream<Number>(layer_.dc_final), {}}; }

  FL_DEVICE void end_c(const CellCarry& carry) const {
    finish<Number>(layer_.dc_initial, carry.dc);
    if (!layer_.dbiases) return;
    const int64_t sequence = int64_t{at_.direction} * layer_.batch + at_.row;
    this->store_gates(
        static_cast<Number*>(layer_.dbiases) + sequence * kGates * layer_.hidden + at_.unit,
        carry.dbiases);
  }

  FL_DEVICE Fetched fetch(int t) const {
    const Array& dcells = layer_.dcells[at_.direction];
    return {this->load_gates(t),
            *this->template at_token<Number>(this->record().c_before, t, layer_.hidden),
            dcells ? dcells.at<Number>(t, at_.row, at_.unit) : 0};
  }

  // Stores and returns the gradient of the gates' pre-activations.
  FL_DEVICE Gates<Number> retreat_c(int t, Mark mark, const Fetched& fetched, Number dfresh,
                                    CellCarry& carry) const {
    if (mark.resets_after(this->reversed())) carry.dc = 0;
    Gates<Number> dz{};
    if (mark.active()) {
      const Number dc = carry.dc + fetched.dcell, held = this->held(Purpose::kZoneoutC, t);
      const auto step =
          Equations::backward(fetched.gates, fetched.c_before, dfresh, masked(dc, 1 - held));
      dz = step.gates;
      carry = {step.c + masked(dc, held), carry.dbiases + dz};
    }
    this->store_gates(
        this->template at_token<T>(layer_.dgates[at_.direction], t, kGates * layer_.hidden), dz);
    return dz;
  }

 private:
  template <class Element>
  FL_DEVICE Number upstream(const Array& dstate) const {
    return dstate ? widen(dstate.at<Element>(at_.direction, at_.row, at_.unit)) : 0;
  }

  template <class Element>
  FL_DEVICE void finish(const Array& dstate, Number value) const {
    if (dstate)
      dstate.at<Element>(at_.direction, at_.row, at_.unit) =
          narrow<Element>(this->starts_reset() ? 0 : value);
  }
};

}  // namespace fl::cuda
