// Vectors at the width of the instruction set being compiled, and their loads, stores and masks.
//
// Everything has a portable form in GCC vector extensions, which also serves the one-lane tails.
// Intrinsics stand in only where the compiler's own choice is several times slower.
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>

#ifdef __AVX2__
#include <immintrin.h>
#endif

#include "../common/problem.h"

#define MABN_ALWAYS __attribute__((always_inline))  // for lambdas

namespace mabn::cpu {

#if defined(__AVX512F__)
constexpr int kVectorBytes = 64;
#elif defined(__AVX2__)
constexpr int kVectorBytes = 32;
#else
constexpr int kVectorBytes = 16;
#endif

constexpr int kCacheLine = 64;

struct BFloat16 { uint16_t bits; };
struct Float16 { uint16_t bits; };

template <class T>
using Wide = std::conditional_t<std::is_same_v<T, double>, double, float>;

template <class A, int N>
struct VectorOf { typedef A type __attribute__((vector_size(sizeof(A) * N))); };
template <class A, int N>
using Vector = typename VectorOf<A, N>::type;

template <class A>
constexpr int kLanes = kVectorBytes / sizeof(A);
template <class A>
using Lanes = Vector<A, kLanes<A>>;

template <int N>
constexpr std::integral_constant<int, N> kConstant;

// body(0) to body(N - 1), each with a constant.
template <int N, class Body>
MABN_INLINE void unrolled(const Body& body) {
  [&]<int... I>(std::integer_sequence<int, I...>) MABN_ALWAYS {
    (body(kConstant<I>), ...);
  }(std::make_integer_sequence<int, N>{});
}

// Hides where a pointer came from, or GCC gives each `pointer + constant` a register of its own and runs out.
template <class T>
MABN_INLINE T* opaque(T* pointer) {
  asm("" : "+r"(pointer));
  return pointer;
}

// Or GCC loads a vector again for each of two uses.
template <class V>
MABN_INLINE V in_register(V v) {
#ifdef __AVX2__
  asm("" : "+v"(v));
#endif
  return v;
}

template <class V>
MABN_INLINE V load_raw(const void* from) {
  V v;
  std::memcpy(&v, from, sizeof v);
  return v;
}

// Lane i of the result is lane `from(i)` of `first` and `second`, laid end to end.
template <class V, class From>
MABN_INLINE V shuffled(V first, V second, From) {
  return [&]<int... I>(std::integer_sequence<int, I...>) MABN_ALWAYS {
#ifdef __clang__
    return __builtin_shufflevector(first, second, From{}(I)...);  // GCC has it only from version 12
#else
    return __builtin_shuffle(first, second, decltype(first == second){From{}(I)...});
#endif
  }(std::make_integer_sequence<int, sizeof(V) / sizeof(first[0])>{});
}

template <int N, class V>
MABN_INLINE auto add_lanes(V v) {
  if constexpr (N == 1) {
    return v[0];
  } else if constexpr (N == 2) {
    return v[0] + v[1];
  } else {
    Vector<std::decay_t<decltype(v[0])>, N / 2> halves[2];
    std::memcpy(halves, &v, sizeof v);
    return add_lanes<N / 2>(halves[0] + halves[1]);
  }
}

// ---- 16-bit floats to fp32 and back, rounding to nearest even

template <int N>
MABN_INLINE Vector<uint32_t, N> zero_extend(Vector<uint16_t, N> bits) {
#ifdef __AVX512F__
  if constexpr (N == 16) return (Vector<uint32_t, N>)_mm512_cvtepu16_epi32((__m256i)bits);
#endif
#ifdef __AVX2__
  if constexpr (N == 8) return (Vector<uint32_t, N>)_mm256_cvtepu16_epi32((__m128i)bits);
#endif
  return __builtin_convertvector(bits, Vector<uint32_t, N>);
}

template <int N>
MABN_INLINE Vector<uint16_t, N> low_halves(Vector<uint32_t, N> bits) {
#ifdef __AVX512F__
  if constexpr (N == 16) return (Vector<uint16_t, N>)_mm512_cvtepi32_epi16((__m512i)bits);
#endif
#ifdef __AVX2__
  if constexpr (N == 8)
    return (Vector<uint16_t, N>)_mm_packus_epi32(_mm256_castsi256_si128((__m256i)bits),
                                                 _mm256_extracti128_si256((__m256i)bits, 1));
#endif
  return __builtin_convertvector(bits, Vector<uint16_t, N>);
}

// Of `first` and then of `second`.
template <int N>
MABN_INLINE Vector<uint16_t, 2 * N> high_halves(Vector<uint32_t, N> first, Vector<uint32_t, N> second) {
  using Halves = Vector<uint16_t, 2 * N>;
#ifdef __AVX2__
  if constexpr (N == 8)
    return (Halves)_mm256_permute4x64_epi64(_mm256_packus_epi32((__m256i)(first >> 16), (__m256i)(second >> 16)), 0xd8);
#endif
  return shuffled((Halves)first, (Halves)second, [](int i) -> int16_t { return 2 * i + 1; });
}

template <int N>
MABN_INLINE Vector<float, N> from_half(Vector<uint16_t, N> half) {
  using F = Vector<float, N>;
  using U = Vector<uint32_t, N>;
#ifdef __AVX512F__
  if constexpr (N == 16) return (F)_mm512_cvtph_ps((__m256i)half);
#endif
#ifdef __AVX2__
  if constexpr (N == 8) return (F)_mm256_cvtph_ps((__m128i)half);
  if constexpr (N == 4) return (F)_mm_cvtph_ps(_mm_cvtsi64_si128((int64_t)half));
#endif
  const U bits = zero_extend<N>(half), magnitude = (bits & 0x7fff) << 13;
  const U finite = (U)((F)magnitude * 0x1p112f);  // rebiases the exponent, subnormals included
  return (F)((magnitude >= 0x7c00u << 13 ? magnitude | 0x7f800000 : finite) | (bits & 0x8000) << 16);
}

template <int N>
MABN_INLINE Vector<uint16_t, N> to_half(Vector<float, N> value) {
  using F = Vector<float, N>;
  using U = Vector<uint32_t, N>;
#ifdef __AVX512F__
  if constexpr (N == 16) return (Vector<uint16_t, N>)_mm512_cvtps_ph((__m512)value, _MM_FROUND_TO_NEAREST_INT);
#endif
#ifdef __AVX2__
  if constexpr (N == 8) return (Vector<uint16_t, N>)_mm256_cvtps_ph((__m256)value, _MM_FROUND_TO_NEAREST_INT);
#endif
  const U magnitude = (U)value & 0x7fffffff;
  const U normal = (magnitude - (112u << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
  const U subnormal = (U)((F)magnitude + 0.5f) - 0x3f000000;  // an ulp of 0.5 is the smallest fp16
  const U beyond = magnitude > 0x7f800000 ? U{} + 0x7e00 : U{} + 0x7c00;
  const U half = magnitude >= 143u << 23 ? beyond : magnitude < 113u << 23 ? subnormal : normal;
  return low_halves<N>(half | ((U)value >> 16 & 0x8000));
}

template <int N>
MABN_INLINE Vector<float, N> from_bfloat(Vector<uint16_t, N> bits) {
#ifdef __AVX2__
  if constexpr (N == 4) return (Vector<float, N>)_mm_unpacklo_epi16(__m128i{}, _mm_cvtsi64_si128((int64_t)bits));
#endif
  return (Vector<float, N>)(zero_extend<N>(bits) << 16);
}

// The upper half of each lane is the result.
template <int N>
MABN_INLINE Vector<uint32_t, N> rounded_for_bfloat(Vector<float, N> value) {
  using U = Vector<uint32_t, N>;
  const U bits = (U)value;
  // Read from memory: in a loop that holds a call, GCC would build each constant again for every vector.
  static constexpr uint32_t kConstants[] = {0x7fff, 1, 0x7fc00000};
  const uint32_t* k = opaque(kConstants);
  return value == value ? bits + k[0] + (bits >> 16 & k[1]) : U{} + k[2];
}

template <int N, class T>
MABN_INLINE Vector<Wide<T>, N> load(const T* from) {
  if constexpr (std::is_same_v<T, BFloat16>)
    return from_bfloat<N>(load_raw<Vector<uint16_t, N>>(from));
  else if constexpr (std::is_same_v<T, Float16>)
    return from_half<N>(load_raw<Vector<uint16_t, N>>(from));
  else
    return load_raw<Vector<T, N>>(from);
}

template <class A, int N, class V>
MABN_INLINE Vector<A, N> widen(V value) {
  [[maybe_unused]] constexpr bool doubles = sizeof(Vector<A, N>) == 2 * sizeof value;
#ifdef __AVX512F__
  if constexpr (doubles && N == 8) return (Vector<A, N>)_mm512_cvtps_pd((__m256)value);
#endif
#ifdef __AVX2__
  if constexpr (doubles && N == 4) return (Vector<A, N>)_mm256_cvtps_pd((__m128)value);
#endif
  return __builtin_convertvector(value, Vector<A, N>);
}

// A streaming store skips the cache, and with it the read that precedes an ordinary store.
// It needs an aligned address, and finish_streaming() before another thread looks.
template <class V>
MABN_INLINE void store_raw(void* to, V v, bool stream) {
#ifdef __AVX512F__
  if constexpr (sizeof v == 64) if (stream) return _mm512_stream_si512(static_cast<__m512i*>(to), (__m512i)v);
#endif
#ifdef __AVX2__
  if constexpr (sizeof v == 32) if (stream) return _mm256_stream_si256(static_cast<__m256i*>(to), (__m256i)v);
  if constexpr (sizeof v == 16) if (stream) return _mm_stream_si128(static_cast<__m128i*>(to), (__m128i)v);
#endif
  std::memcpy(to, &v, sizeof v);
}

// Outputs this large would leave the cache before their next use. Measured on a Xeon and on two EPYCs.
inline int64_t stream_bytes() {
#ifdef __AVX512F__
  if (__builtin_cpu_is("intel")) return 4 << 20;
#endif
  return 8 << 20;
}

template <class... Pointers>
bool on_cache_lines(Pointers... pointers) {
  return ((reinterpret_cast<uintptr_t>(pointers) % kCacheLine == 0) && ...);
}

// An ordinary store in a run that will reach `later`. A Xeon waits for each line that it wasn't told to fetch.
template <class V>
MABN_INLINE void store_in_run(void* to, V v, const void* later) {
  if constexpr (kVectorBytes == 64) __builtin_prefetch(later, 1);
  store_raw(to, v, false);
}

MABN_INLINE void finish_streaming() {
#ifdef __AVX2__
  _mm_sfence();
#endif
}

// ---- one bit a lane

// `flags` is the result of a vector comparison.
template <int N, class Flags>
MABN_INLINE uint32_t to_bits(Flags flags) {
#ifdef __AVX512F__
  if constexpr (N == 16) return _mm512_movepi32_mask((__m512i)flags);
  if constexpr (N == 8 && sizeof flags == 64) return _mm512_movepi64_mask((__m512i)flags);
#endif
#ifdef __AVX2__
  if constexpr (N == 8 && sizeof flags == 32) return _mm256_movemask_ps((__m256)flags);
#endif
  uint32_t bits = 0;
  for (int lane = 0; lane < N; ++lane) bits |= flags[lane] & 1u << lane;
  return bits;
}

template <int N, class V>
MABN_INLINE V keep_where(uint32_t bits, int first, V value, V otherwise) {
  decltype(value == value) lane_bit;
  for (int lane = 0; lane < N; ++lane) lane_bit[lane] = 1 << (first + lane);
  return (lane_bit & static_cast<int32_t>(bits)) == lane_bit ? value : otherwise;
}

}  // namespace mabn::cpu
