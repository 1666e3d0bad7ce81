// V neighbouring elements, moved by one load or store of up to 16 bytes.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>
#include <cstring>
#include <type_traits>

namespace mabn::cuda {

template <class T>
using Wide = std::conditional_t<std::is_same_v<T, double>, double, float>;

template <int Bytes> struct Word;
template <> struct Word<2> { using type = uint16_t; };
template <> struct Word<4> { using type = uint32_t; };
template <> struct Word<8> { using type = uint2; };
template <> struct Word<16> { using type = uint4; };

// Held as raw words until use: unpacking would wait for the load, and hold up the loads behind it.
template <class T, int V>
struct Pack {
  using Bits = typename Word<sizeof(T) * V>::type;
  Bits bits;

  static __device__ __forceinline__ Pack load(const void* from, int64_t offset) {
    return {__ldg(reinterpret_cast<const Bits*>(static_cast<const T*>(from) + offset))};
  }

  __device__ __forceinline__ Wide<T> operator[](int i) const {
    T values[V];
    memcpy(static_cast<void*>(values), &bits, sizeof bits);
    if constexpr (std::is_same_v<T, __half>) return __half2float(values[i]);
    else if constexpr (std::is_same_v<T, __nv_bfloat16>) return __bfloat162float(values[i]);
    else return values[i];
  }

  // Rounds to nearest even.
  static __device__ __forceinline__ void store(void* to, int64_t offset, const Wide<T> (&values)[V]) {
    Bits bits;
    if constexpr (sizeof(T) == 2) {  // one instruction converts two
      uint32_t pairs[(V + 1) / 2];
#pragma unroll
      for (int i = 0; i < V; i += 2) pairs[i / 2] = narrow(values[i], values[(i + 1) % V]);
      memcpy(&bits, pairs, sizeof bits);
    } else {
      memcpy(&bits, values, sizeof bits);
    }
    __stwb(reinterpret_cast<Bits*>(static_cast<T*>(to) + offset), bits);  // nvcc splits a plain assignment
  }

 private:
  static __device__ __forceinline__ uint32_t narrow(float low, float high) {
    const auto pair = [&] {
      if constexpr (std::is_same_v<T, __half>) return __floats2half2_rn(low, high);
      else return __floats2bfloat162_rn(low, high);
    }();
    uint32_t bits;
    memcpy(&bits, &pair, sizeof bits);
    return bits;
  }
};

}  // namespace mabn::cuda
