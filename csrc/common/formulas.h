// The per-element arithmetic, for scalars and for SIMD vectors.
//
// With s = 1 / sqrt(var + eps): centred = x - mean, scale = weight * s and slope = p * s.
// Centring first, where one multiply-add would do, keeps the digits of data far from zero.
#pragma once

#include "problem.h"

namespace mabn {

template <class V>
MABN_INLINE V normalised(V centred, V scale, V bias) {
  return centred * scale + bias;
}

// Written with <= so that NaN passes, as it does in torch.
template <class V>
MABN_INLINE auto is_clipped(V z) {
  return z <= V{};
}

// weight * s * t + p * h + q, the form of both dx (t = g) and d_dy (t = u).
template <class V>
MABN_INLINE V pulled_back(V t, V scale, V centred, V slope, V q) {
  return t * scale + (centred * slope + q);
}

}  // namespace mabn
