// Builds a format's row of the kernel table.
#pragma once

#include "cpu/linear/kernels/bfloat_words.h"
#include "cpu/linear/kernels/float_product.h"
#include "cpu/linear/kernels/int8_product.h"
#include "cpu/linear/kernels/short_decode.h"

namespace tq::TQ_ISA {

template <void (*kRearrange)(Block)>
void rearrange_panel(uint8_t* block) {
  TQ_NO_UNROLL for (int row = 0; row < kPanelRows; row += kLanes) kRearrange({block, row});
}

template <class F>
constexpr int field_bytes() {
  int bytes = 0;
  for (const Fields& fields : F::kFields) bytes += fields.width * fields.count;
  return bytes;
}

template <class F, class Pairs = BFloatPairs>
constexpr cpu::FormatKernels format_kernels() {
  static_assert(field_bytes<F>() * kPanelRows == kPackedBytes<F>);
  static_assert(F::kScheme.block == cpu::block_weights(format_of(F::kId)));
  cpu::FormatKernels kernels{.floats = float_product<F>()};
  if constexpr (requires(U32 codes, U32(&pairs)[2]) {
                  Decoder<typename F::Element>::as_units(codes, pairs);
                }) {
    kernels.floats.decode[0] = decode_shorts<F>;
  }
  for (int i = 0; const Fields& fields : F::kFields) kernels.fields[i++] = fields;
  if constexpr (requires { F::to_packed; }) {
    kernels.to_packed = rearrange_panel<F::to_packed>;
    kernels.to_canonical = rearrange_panel<F::to_canonical>;
  }
  if constexpr (requires { requires !F::kFitsInt8; }) {
    kernels.int8 = kernels.floats;
    kernels.int8.prepare = round_activations<F::kScheme.block>;
  } else {
    kernels.int8 = int8_product<F>();
  }
  if constexpr (requires {
                  typename F::Element;
                  Pairs::pay;
                }) {
    kernels.bfloats = float_product<F, BFloatWords<Pairs>>();
    kernels.bfloats_pay = Pairs::pay;
  }
  return kernels;
}

// The rows are defined in three files, so that they compile in parallel.
#define TQ_DEFINE_KERNELS(name, ...) \
  extern constinit const cpu::FormatKernels name##_kernels = format_kernels<name>();

}  // namespace tq::TQ_ISA
