// Stored keys and values. `piece` gives numbers [8 * index, 8 * index + 8) of a row; within the
// row's last 32, those past its end are zeros.
#pragma once

#include "formats/common/format.h"
#include "generated/formats.h"

template <typename Element, uint kHeadDim>
struct FloatRows {
  static constant constexpr uint kDim = kHeadDim;
  static TQ_INLINE Piece piece(const device uchar* row, uint index) {
    return {Element::widen(load_within<Element, kHeadDim>(row, 8 * index)),
            Element::widen(load_within<Element, kHeadDim>(row, 8 * index + 4))};
  }
};

template <typename Format, uint kHeadDim>
struct BlockRows {
  static constant constexpr uint kDim = kHeadDim;
  static TQ_INLINE Piece piece(const device uchar* row, uint index) {
    return weights_of<Format>(row, index / 4, index / 2 % 2, index % 2);
  }
};
