// The gated activations on a site's values. Their formulas are long, so most sweeps call one copy of each.
#pragma once

#include "site.h"

namespace mabn::cpu {

template <class V, int K>
[[gnu::noinline]] Bundle<V, K> gated_value(Activation f, Bundle<V, K> z) {
  return bundle<K>([&](int k) MABN_ALWAYS { return gated(f, z.parts[k]).value; });
}

// The same with no call, for a sweep that serves one kind.
template <Activation::Kind Kind>
struct Inlined {
  template <class V, int K>
  MABN_INLINE Bundle<V, K> operator()(const auto&, Bundle<V, K> z) const {
    return bundle<K>([&](int k) MABN_ALWAYS { return gated({Kind}, z.parts[k]).value; });
  }
};

template <class V, int K>
[[gnu::noinline]] Bundle<V, K> gated_gradient(Activation f, Bundle<V, K> z, Bundle<V, K> dy) {
  return bundle<K>([&](int k) MABN_ALWAYS { return chained(f, z.parts[k], dy.parts[k], gated(f, z.parts[k]).first); });
}

template <class V, int K>
[[gnu::noinline]] Curved<Bundle<V, K>> gated_curve(Activation f, Bundle<V, K> z, Bundle<V, K> dy, Bundle<V, K> pulled) {
  Curved<Bundle<V, K>> all;
  for (int k = 0; k < K; ++k) {
    const Curved<V> one = curved(f, z.parts[k], dy.parts[k], pulled.parts[k]);
    all.g.parts[k] = one.g, all.d_dy.parts[k] = one.d_dy, all.d_z.parts[k] = one.d_z;
  }
  return all;
}

}  // namespace mabn::cpu
