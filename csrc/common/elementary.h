// The exponential and the normal distribution, for float, double and GCC's vectors of either.
//
// In fp32 they are good to a few roundings. fp64 goes to the library, lane by lane.
#pragma once

#include <cmath>
#include <cstdint>
#include <type_traits>

#ifdef __CUDACC__
#define MABN_INLINE __host__ __device__ __forceinline__
#else
#define MABN_INLINE inline __attribute__((always_inline))
#endif

namespace mabn {

template <class V, class = void>
struct ElementOf { using type = V; };
template <class V>
struct ElementOf<V, std::void_t<decltype(V{}[0])>> { using type = std::decay_t<decltype(V{}[0])>; };
template <class V>
using Element = typename ElementOf<V>::type;

template <class V>
MABN_INLINE V filled(double value) {
  return Element<V>(value) - V{};
}

template <class V, class Function>
MABN_INLINE V by_lane(V v, Function function) {
  if constexpr (std::is_arithmetic_v<V>) v = function(v);
  else for (unsigned lane = 0; lane < sizeof v / sizeof v[0]; ++lane) v[lane] = function(v[lane]);
  return v;
}

// From the constant term up.
template <class V, class... Higher>
MABN_INLINE V polynomial(V x, float lowest, Higher... higher) {
  if constexpr (sizeof...(higher) == 0) return filled<V>(lowest);
  else return polynomial(x, higher...) * x + lowest;
}

// e^x for x <= 0. Vectors give 0 in place of a subnormal.
template <class V>
MABN_INLINE V decay(V x) {
  if constexpr (std::is_arithmetic_v<V> || std::is_same_v<Element<V>, double>) {
    return by_lane(x, [](Element<V> lane) { return std::exp(lane); });
  } else {
    using Bits = decltype(x < x);
    constexpr float kRounder = 0x1.8p23f + 127;  // leaves a biased exponent in a sum's lowest bits
    const V biased = x * 1.44269504f + kRounder, n = biased - kRounder;
    const V rest = x - n * 0.693359375f + n * 2.12194440e-4f;  // ln 2 in two parts, the first product exact
    const V power =
        polynomial(rest, 1.f, 1.f, 0.499999934f, 0.166665204f, 0.0416683909f, 0.00836874165f, 0.00138145172f);
    return x < -87.f ? V{} : power * (V)((Bits)biased << 23);
  }
}

// The chance that a standard normal value exceeds a >= 0, given bell = e^(-a^2 / 2).
template <class V>
MABN_INLINE V normal_tail(V a, V bell) {
  if constexpr (std::is_same_v<Element<V>, double>) {
    return by_lane(a, [](double lane) { return std::erfc(lane * 0.7071067811865476) / 2; });
  } else {
    const V t = 1.f / (a * 0.28125f + 1.f);  // a minimax fit, to 6e-8 of the value
    return bell * t * polynomial(t, 0.112179869f, 0.112604427f, 0.100447043f, 0.0959866873f, 0.0430664226f,
                                 0.0371275097f, 0.0523742241f, -0.0751483514f, 0.0213621952f);
  }
}

}  // namespace mabn
