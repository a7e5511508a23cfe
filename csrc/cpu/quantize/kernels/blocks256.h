// The encoders of the formats with 256 weights a block, where each group of 16 or 32 weights has
// for its scale a small integer multiple of the block's FP16 unit.
//
// Every group is first fitted freely, and the largest scale sets the unit. Rounding a group's
// scale to a multiple can throw it out of the dip that the fit found, so the multiples around it
// are compared by their true error.
#pragma once

#include "cpu/quantize/kernels/blocks32.h"

namespace tq::TQ_ISA::quantize {

// The FP16 unit of which the largest of `values` is the multiple `extreme`. Small weights have
// a subnormal unit with few bits, which is rounded up, lest the largest values be clipped.
inline Floats unit_for(const Floats* values, int count, float extreme) {
  const Floats unit = peak_of(values, count) / extreme;
  return round_to_half(with_sign_of(abs(unit) + 0.45f * kHalfMinSubnormal, unit));
}

// weight = unit * multiple * level, with the multiples in `Multiples`, a grid.
template <class Grid, int Group, class Multiples>
struct ScaledGroups {
  static constexpr int kGroups = 256 / Group;
  Floats unit;
  Ints multiples[kGroups];  // as codes of Multiples
  Ints codes[256];

  ScaledGroups(const Floats* x, Sweep below, Sweep above) {
    Floats scales[kGroups];
    for (int g = 0; g < kGroups; ++g) {
      scales[g] = fit_scale<Grid, Group>(x + g * Group, below, above).scale;
    }
    unit = unit_for(scales, kGroups, Multiples::kLow);
    for (int g = 0; g < kGroups; ++g) {
      const Floats* group = x + g * Group;
      const Floats ideal = scales[g] * inverse_or_zero(unit);
      Fit best;  // in units
      for (int step = -1; step <= 1; ++step) {
        const Floats multiple = Multiples::nearest(ideal + splat(step));
        const Floats error = squared_error<Grid, Group>(group, unit * multiple, Floats{});
        best.keep_better({multiple, Floats{}, error});
      }
      multiples[g] = Multiples::code(best.scale);
      write_codes<Grid, Group>(group, unit * best.scale, Floats{}, codes + g * Group);
    }
  }
};

// weight = unit * multiple * level - min_unit * min_multiple
template <class Grid, int Group, class Multiples>
struct AffineGroups {
  static constexpr int kGroups = 256 / Group;
  Floats unit, min_unit;
  Ints multiples[kGroups], min_multiples[kGroups];
  Ints codes[256];

  AffineGroups(const Floats* x, Sweep insets) {
    Floats scales[kGroups], mins[kGroups];
    for (int g = 0; g < kGroups; ++g) {
      const Fit fit = fit_affine<Grid, Group>(x + g * Group, insets, 0.0f);
      scales[g] = fit.scale;
      mins[g] = -fit.offset;
    }
    unit = unit_for(scales, kGroups, Multiples::kHigh);
    min_unit = unit_for(mins, kGroups, Multiples::kHigh);
    for (int g = 0; g < kGroups; ++g) {
      const Fit best = best_multiples(x + g * Group, scales[g], mins[g]);
      multiples[g] = to_ints(best.scale);
      min_multiples[g] = to_ints(best.offset);
      write_codes<Grid, Group>(x + g * Group, unit * best.scale, -min_unit * best.offset,
                               codes + g * Group);
    }
  }

 private:
  // For each of three scales, tries the two minimums that best keep the grid's middle in place.
  Fit best_multiples(const Floats* group, Floats scale, Floats minimum) const {
    Fit best;  // in units
    for (int step = -1; step <= 1; ++step) {
      const Floats multiple = Multiples::nearest(scale * inverse_or_zero(unit) + splat(step));
      const Floats centred = minimum + (unit * multiple - scale) * (Grid::kHigh / 2);
      for (int side = -1; side <= 1; side += 2) {
        const Floats min_multiple =
            Multiples::nearest(centred * inverse_or_zero(min_unit) + 0.5f * side);
        const Floats error =
            squared_error<Grid, Group>(group, unit * multiple, -min_unit * min_multiple);
        best.keep_better({multiple, min_multiple, error});
      }
    }
    return best;
  }
};

template <>
inline void encode<FormatId::q2_k>(const Floats* x, ByteWriter out) {
  const AffineGroups<IntegerGrid<0, 3>, 16, IntegerGrid<0, 15>> block(x, {0.0f, 0.35f, 3});
  for (int g = 0; g < 16; ++g) out.byte(block.multiples[g] | block.min_multiples[g] << 4);
  out.fields<2, 32>(block.codes, 256);
  out.half(block.unit);
  out.half(block.min_unit);
}

template <>
inline void encode<FormatId::q3_k>(const Floats* x, ByteWriter out) {
  const ScaledGroups<IntegerGrid<-4, 3>, 16, IntegerGrid<-32, 31>> block(x, {-3.1f, -0.3f, 6},
                                                                         {2.8f, 0.4f, 3});
  out.fields<1, 32>(block.codes, 256, 2);
  out.fields<2, 32>(block.codes, 256);
  out.fields<4, 8>(block.multiples, 16);
  out.fields<2, 4>(block.multiples, 16, 4);
  out.half(block.unit);
}

// What q4_k and q5_k start with. Groups 0 to 3 have their 6-bit multiples whole; those of groups
// 4 to 7 are split between the two spare bits above them and four bytes of nibbles.
template <class Block>
void write_units_and_multiples(const Block& block, ByteWriter& out) {
  const Ints *scales = block.multiples, *mins = block.min_multiples;
  out.half(block.unit);
  out.half(block.min_unit);
  for (int g = 0; g < 4; ++g) out.byte(scales[g] | (scales[g + 4] >> 4) << 6);
  for (int g = 0; g < 4; ++g) out.byte(mins[g] | (mins[g + 4] >> 4) << 6);
  for (int g = 4; g < 8; ++g) out.byte((scales[g] & 15) | mins[g] << 4);
}

template <>
inline void encode<FormatId::q4_k>(const Floats* x, ByteWriter out) {
  const AffineGroups<IntegerGrid<0, 15>, 32, IntegerGrid<0, 63>> block(x, {-0.35f, 0.35f, 3});
  write_units_and_multiples(block, out);
  out.fields<4, 32>(block.codes, 256);
}

template <>
inline void encode<FormatId::q5_k>(const Floats* x, ByteWriter out) {
  const AffineGroups<IntegerGrid<0, 31>, 32, IntegerGrid<0, 63>> block(x, {-0.35f, 0.35f, 3});
  write_units_and_multiples(block, out);
  out.fields<1, 32>(block.codes, 256, 4);
  out.fields<4, 32>(block.codes, 256);
}

template <>
inline void encode<FormatId::q6_k>(const Floats* x, ByteWriter out) {
  const ScaledGroups<IntegerGrid<-32, 31>, 16, IntegerGrid<-128, 127>> block(x, {-32.4f, 0.4f, 14},
                                                                             {});
  out.fields<4, 64>(block.codes, 256);
  out.fields<2, 32>(block.codes, 256, 4);
  for (const Ints& multiple : block.multiples) out.byte(multiple - 128);
  out.half(block.unit);
}

template <>
inline void encode<FormatId::iq4_xs>(const Floats* x, ByteWriter out) {
  const ScaledGroups<Iq4Grid, 32, IntegerGrid<-32, 31>> block(x, kIq4Below, kIq4Above);
  out.half(block.unit);
  out.fields<2, 1>(block.multiples, 8, 4);
  out.fields<4, 1>(block.multiples, 8);
  out.fields<4, 16>(block.codes, 256);
}

}  // namespace tq::TQ_ISA::quantize
