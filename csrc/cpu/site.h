// What a kernel's body sees: a few neighbouring vectors of one line.
//
// Taking several at once shares out the tests for absent tensors, which would cost as much as the arithmetic.
#pragma once

#include "../common/formulas.h"
#include "simd.h"

namespace mabn::cpu {

template <class V, int K>
struct Bundle {
  V parts[K];

  static MABN_INLINE Bundle of(const auto& part) {
    Bundle result;
    unrolled<K>([&](int k) MABN_ALWAYS { result.parts[k] = part(k); });
    return result;
  }

  MABN_INLINE Bundle operator+(Bundle b) const { return of([&](int k) MABN_ALWAYS { return parts[k] + b.parts[k]; }); }
  MABN_INLINE Bundle operator-(Bundle b) const { return of([&](int k) MABN_ALWAYS { return parts[k] - b.parts[k]; }); }
  MABN_INLINE Bundle operator*(Bundle b) const { return of([&](int k) MABN_ALWAYS { return parts[k] * b.parts[k]; }); }

  MABN_INLINE void add_to(auto* sums) const {
    constexpr int N = sizeof(V) / sizeof *sums;
    unrolled<K>([&](int k) MABN_ALWAYS { store_raw(sums + k * N, load_raw<V>(sums + k * N) + parts[k], false); });
  }

  MABN_INLINE auto total() const {
    V sum = parts[0];
    for (int k = 1; k < K; ++k) sum += parts[k];
    return add_lanes<sizeof sum / sizeof sum[0]>(sum);
  }
};

template <int K>
MABN_INLINE auto bundle(const auto& part) {
  return Bundle<decltype(part(0)), K>::of(part);
}

// K vectors of N elements, stored as T and computed in A.
template <class T, class A, int N, int K, bool ChannelsLast>
struct Site {
  using V = Vector<A, N>;
  using Values = Bundle<V, K>;
  static constexpr int kMaskBytes = (N * K + 7) / 8, kAheadBytes = 4096;

  int64_t line_start, mask_start, column, entry;
  bool stream;

  MABN_INLINE Values read(const void* from) const {
    if (!from) return {};
    const T* at = static_cast<const T*>(from) + line_start + column;
    prefetch_past(at);
    return bundle<K>([&](int k) MABN_ALWAYS { return widen<A, N>(load<N>(at + k * N)); });
  }

  // Exact values were read as T, and so need no rounding.
  MABN_INLINE void write(void* to, Values values, bool are_exact = false) const {
    if constexpr (std::is_same_v<T, BFloat16>)
      store_bfloat(to, [&](int k) MABN_ALWAYS {
        return are_exact ? (Vector<uint32_t, N>)values.parts[k] : rounded_for_bfloat<N>(values.parts[k]);
      });
    else if constexpr (std::is_same_v<T, Float16>)
      store(to, bundle<K>([&](int k) MABN_ALWAYS { return to_half<N>(values.parts[k]); }));
    else
      store(to, values);
  }

  // From a dense [domains, channels] array.
  MABN_INLINE Values coefficient(const A* table) const {
    return bundle<K>([&](int k) MABN_ALWAYS {
      return ChannelsLast ? load_raw<V>(table + entry + column + k * N) : table[entry] - V{};
    });
  }

  // Multiplies each of `values` by the derivative of a piecewise-linear activation.
  MABN_INLINE void mask(const Derivative& from, auto&... values) const {
    if (!from.mask) return;
    uint32_t bits = 0;
    std::memcpy(&bits, from.mask + mask_start + (column >> 3), kMaskBytes);
    bits >>= first_bit();
    const auto times = [&](Activation f, Values t) MABN_ALWAYS {
      return bundle<K>([&](int k)
                           MABN_ALWAYS { return keep_where<N>(bits, k * N, t.parts[k], leaked(f, t.parts[k])); });
    };
    if (from.activation.kind != Activation::LeakyRelu) [[likely]] ((values = times({Activation::Relu}, values)), ...);
    else ((values = times({Activation::LeakyRelu, from.activation.slope}, values)), ...);
  }

  // Applies a piecewise-linear activation of a constant kind. Also writes the mask, if there is one.
  MABN_INLINE Values rectify(Activation f, Values z, uint8_t* mask) const {
    uint32_t bits = 0;
    const Values y = bundle<K>([&](int k) MABN_ALWAYS {
      bits |= to_bits<N>(passes(f, z.parts[k])) << k * N;
      return rectified(f, z.parts[k]);
    });
    if (mask) {
      uint8_t* byte = mask + mask_start + (column >> 3);
      if (first_bit()) bits = *byte | bits << first_bit();
      std::memcpy(byte, &bits, kMaskBytes);
    }
    return y;
  }

 private:
  MABN_INLINE int first_bit() const { return N * K < 8 ? column & 7 : 0; }

  // A Xeon doesn't look far enough ahead by itself. Nor does an EPYC, if widening takes many instructions a byte.
  static MABN_INLINE void prefetch_past(const T* at) {
    if constexpr (kVectorBytes == 64 || sizeof(A) > sizeof(T))
      for (size_t i = 0; i < N * K; i += kCacheLine / sizeof(T)) __builtin_prefetch(at + i + kAheadBytes / sizeof(T));
  }

  // Stores the upper half of each lane.
  MABN_INLINE void store_bfloat(void* to, const auto& bits) const {
    if constexpr (K % 2 == 0)
      store(to, bundle<K / 2>([&](int k) MABN_ALWAYS { return high_halves<N>(bits(2 * k), bits(2 * k + 1)); }));
    else
      store(to, bundle<K>([&](int k) MABN_ALWAYS { return low_halves<N>(bits(k) >> 16); }));
  }

  template <class Part, int Count>
  MABN_INLINE void store(void* to, Bundle<Part, Count> stored) const {
    T* at = static_cast<T*>(to) + line_start + column;
    if (!stream && kVectorBytes == 64) prefetch_past(at);
    if (stream) unrolled<Count>([&](int k) MABN_ALWAYS { store_raw(at + k * N * K / Count, stored.parts[k], true); });
    else unrolled<Count>([&](int k) MABN_ALWAYS { store_raw(at + k * N * K / Count, stored.parts[k], false); });
  }
};

// What a body adds to its channel's two sums.
template <class Values>
struct Terms {
  Values first, second;

  MABN_INLINE void operator+=(Terms other) { first = first + other.first, second = second + other.second; }
};

}  // namespace mabn::cpu
