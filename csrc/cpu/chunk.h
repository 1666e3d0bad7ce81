// The product of many pixels' channels with a chunk of the weight that stays in the first cache.
//
// Every output adds its terms in the order of the channels, so skipping zeros changes no finite result.
#pragma once

#include <bit>

#include "convolution.h"
#include "panels.h"

namespace mabn::cpu {

template <class A>
struct Chunk {
  static constexpr int kDepth = kFewestChannels, kWidth = 256 / sizeof(A);  // inputs and outputs
  static constexpr int kVectors = kWidth / kLanes<A>;
  static constexpr int kAhead = 4;  // `sources` and `targets` have this many entries past the last pixel
  using V = Lanes<A>;
  using Row = V[kVectors];

  const Row* weights;
  const A* const* sources;  // each pixel's channels,
  int64_t channel;          // of which this is the chunk's first
  int64_t counted;          // channels from there that the sums already hold
  const Row* earlier;       // each pixel's sums so far, or null
  A* const* targets;        // where each pixel's sums go,
  int64_t output;           // from this offset
  const A* upcoming;        // the next chunk of the weight,
  int64_t upcoming_stride;  // in runs this far apart

  void multiply(int64_t pixels) const {
    const int64_t dense = has_many_zeros(pixels) ? 0 : pixels - pixels % kDenseRows;
    add_every_term(*this, dense);
    add_nonzero_terms(*this, dense, pixels);
  }

 private:
  static constexpr int kDenseRows = kRegisterRows / 2, kDenseVectors = 4, kUnroll = 24 / kDenseRows;

  // Skipping needs a load for every product, and repays that below this share of nonzeros.
  static constexpr double kDensest = kVectorBytes == 64 ? 0.55 : 0.7;

  MABN_INLINE const A* x(int64_t pixel) const { return opaque(sources[pixel] + channel); }
  MABN_INLINE V* y(int64_t pixel) const { return opaque(reinterpret_cast<V*>(targets[pixel] + output)); }

  MABN_INLINE uint64_t nonzeros(int64_t pixel) const {
    const A* from = x(pixel);
    uint64_t bits = 0;
    for (int i = 0; i < kDepth; i += kLanes<A>) bits |= uint64_t{to_bits<kLanes<A>>(load_raw<V>(from + i) != 0)} << i;
    return bits;
  }

  bool has_many_zeros(int64_t pixels) const {
    constexpr int kSamples = 7;
    int terms = 0;
    for (int i = 0; i < kSamples; ++i) terms += std::popcount(nonzeros(pixels * (2 * i + 1) / (2 * kSamples)));
    return terms < kDensest * kSamples * kDepth;
  }

  // The addresses jump too far for the CPU to foresee.
  MABN_INLINE void prefetch(int64_t pixel) const {
    constexpr int kLine = kCacheLine / sizeof(A);
    const A *source = x(pixel + kAhead), *target = reinterpret_cast<A*>(y(pixel + kAhead));
    for (int i = 0; i < kDepth; i += kLine) __builtin_prefetch(source + i);
    for (int i = 0; i < kWidth; i += kLine) __builtin_prefetch(target + i, 1);
    if (pixel >= kDepth) return;
    const A* run = opaque(upcoming + pixel * upcoming_stride);
    for (int i = 0; i < kWidth; i += kLine) __builtin_prefetch(run + i, 0, 2);
  }

  // These two take the chunk by value, so that the compiler knows that no store changes it.
  [[gnu::noinline]] static void add_nonzero_terms(const Chunk c, int64_t begin, int64_t end) {
    uint64_t next = c.nonzeros(begin);
    for (int64_t pixel = begin; pixel < end; ++pixel) {
      const A* x = c.x(pixel);
      uint64_t bits = next & ~uint64_t{} << c.counted;
      next = c.nonzeros(pixel + 1);
      c.prefetch(pixel);
      Row sums;
      unrolled<kVectors>([&](int j) MABN_ALWAYS { sums[j] = c.earlier ? c.earlier[pixel][j] : V{}; });
      for (; bits; bits &= bits - 1) {
        const unsigned i = std::countr_zero(bits);
        unrolled<kVectors>([&](int j) MABN_ALWAYS { sums[j] += x[i] * c.weights[i][j]; });
      }
      V* y = c.y(pixel);
      unrolled<kVectors>([&](int j) MABN_ALWAYS { y[j] = sums[j]; });
    }
  }

  [[gnu::noinline]] static void add_every_term(const Chunk c, int64_t end) {
    const auto each_sum = [](const auto& visit) MABN_ALWAYS {
      unrolled<kDenseRows * kDenseVectors>([&](int n) MABN_ALWAYS { visit(n % kDenseRows, n / kDenseRows); });
    };
    for (int64_t first = 0; first < end; first += kDenseRows) {
      unrolled<kDenseRows>([&](int r) MABN_ALWAYS { c.prefetch(first + r); });
#pragma GCC unroll 1
      for (int j = 0; j < kVectors; j += kDenseVectors) {
        V sums[kDenseRows][kDenseVectors] = {};
        if (c.earlier) {
          const V* earlier = opaque(c.earlier[first] + j);
          each_sum([&](int r, int k) MABN_ALWAYS { sums[r][k] = earlier[r * kVectors + k]; });
        }
        const A* x[kDenseRows];
        unrolled<kDenseRows>([&](int r) MABN_ALWAYS { x[r] = c.x(first + r); });
#pragma GCC unroll 1
        for (int64_t i = c.counted; i < kDepth; i += kUnroll) {
          const V* w = opaque(c.weights[i] + j);
          unrolled<kUnroll>([&](int u) MABN_ALWAYS {
            each_sum([&](int r, int k) MABN_ALWAYS { sums[r][k] += x[r][i + u] * w[u * kVectors + k]; });
          });
        }
        V* y[kDenseRows];
        unrolled<kDenseRows>([&](int r) MABN_ALWAYS { y[r] = opaque(c.y(first + r) + j); });
        each_sum([&](int r, int k) MABN_ALWAYS { y[r][k] = sums[r][k]; });
      }
    }
  }
};

}  // namespace mabn::cpu
