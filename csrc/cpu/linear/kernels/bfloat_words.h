// FPx weights times BF16 activations, where the instruction set multiplies pairs of BF16 into FP32
// sums. Both factors are exact in BF16, so this is the float product at twice its rate, except that
// subnormal activations and products count as zero.
#pragma once

#include "cpu/formats/common/block.h"

namespace tq::TQ_ISA {

// See FloatWords. A step is two words: its weights 0 and 2, then 1 and 3.
template <class Pairs>
struct BFloatWords {
  static constexpr int kWeights = 2;

  template <class F>
  struct Values {
    static constexpr float kCorrection = 1;
    Block block;

    TQ_INLINE Values(Block b, unsigned) : block(b) {}
    TQ_INLINE void get(unsigned step, F32 (&words)[2]) const {
      const U32 codes = F::elements(block, step);
      words[0] = F32(Decoder<typename F::Element>::as_bfloats(codes));
      words[1] = F32(Decoder<typename F::Element>::as_bfloats(codes >> 8));
    }
  };

  static TQ_INLINE F32 add(F32 sum, F32 w, const float* x) {
    return Pairs::add_products(sum, U32(w), splat_word(x));
  }

  template <int kBlock>
  static void prepare(const float* x, int blocks, uint8_t* prepared) {
    for (int i = 0; i < blocks * kBlock; i += kLanes) {
      store(prepared + 2 * i, Pairs::pair_up(load<F32>(x + i)));
    }
  }
};

}  // namespace tq::TQ_ISA
