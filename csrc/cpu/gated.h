// The gated activations on a site's values. Their formulas are long, so most sweeps call one copy of each.
#pragma once

#include "site.h"

namespace mabn::cpu {

// For the references that these functions take. By value, GCC would copy AVX2 vectors in halves, which stalls their
// loads. A reference to the sweep's own values would keep those in memory, for every other activation too.
template <class V, int K>
MABN_INLINE Bundle<V, K> copied(Bundle<V, K> values) {
  return bundle<K>([&](int k) MABN_ALWAYS { return values.parts[k]; });
}

template <class V, int K>
[[gnu::noinline]] Bundle<V, K> gated_value(Activation f, const Bundle<V, K>& z) {
  return bundle<K>([&](int k) MABN_ALWAYS { return gated(f, z.parts[k]).value; });
}

template <class V, int K>
[[gnu::noinline]] Bundle<V, K> gated_gradient(Activation f, const Bundle<V, K>& z, const Bundle<V, K>& dy) {
  return bundle<K>([&](int k) MABN_ALWAYS { return chained(f, z.parts[k], dy.parts[k], gated(f, z.parts[k]).first); });
}

template <class V, int K>
[[gnu::noinline]] Curved<Bundle<V, K>> gated_curve(Activation f, const Bundle<V, K>& z, const Bundle<V, K>& dy,
                                                   const Bundle<V, K>& pulled) {
  Curved<Bundle<V, K>> all;
  for (int k = 0; k < K; ++k) {
    const Curved<V> one = curved(f, z.parts[k], dy.parts[k], pulled.parts[k]);
    all.g.parts[k] = one.g, all.d_dy.parts[k] = one.d_dy, all.d_z.parts[k] = one.d_z;
  }
  return all;
}

// The first two with no call, for a sweep that serves one kind.
template <Activation::Kind Kind>
struct Inlined {
  template <class V, int K>
  MABN_INLINE Bundle<V, K> operator()(const auto&, Bundle<V, K> z) const {
    return bundle<K>([&](int k) MABN_ALWAYS { return activated({Kind}, z.parts[k]); });
  }

  template <class V, int K>
  MABN_INLINE Bundle<V, K> operator()(const auto&, const auto& work_out_z, Bundle<V, K> dy) const {
    const Bundle<V, K> z = work_out_z();
    return bundle<K>([&](int k) MABN_ALWAYS { return times_derivative({Kind}, z.parts[k], dy.parts[k]); });
  }
};

// Mobile networks' two activations, for which a call would cost the most, get sweeps of their own in fp32.
template <class T>
auto with_inlined(Activation f, const auto& sweep_with, const auto& any_kind) {
  if constexpr (std::is_same_v<T, float>) {
    if (f.kind == Activation::Silu) return sweep_with(Inlined<Activation::Silu>{});
    if (f.kind == Activation::Hardswish) return sweep_with(Inlined<Activation::Hardswish>{});
  }
  return sweep_with(any_kind);
}

}  // namespace mabn::cpu
