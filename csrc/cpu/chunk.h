// The product of many pixels' terms with a chunk of the weight that stays in the first cache.
//
// Every output adds its terms in order, so skipping zeros changes no result while the weights are finite.
#pragma once

#include <bit>

#include "rows.h"

namespace mabn::cpu {

template <class A>
struct Chunk {
  static constexpr int kDepth = 64, kStrip = cpu::kStrip<A>;  // the most terms, and the outputs of one strip
  static constexpr int kStrips = kVectorBytes == 64 ? 2 : 1, kWidth = kStrips * kStrip;
  static constexpr int kStripVectors = kStrip / kLanes<A>, kVectors = kStrips * kStripVectors;
  static constexpr int kAhead = 6;  // `sources` has this many entries past the last pixel
  using V = Lanes<A>;
  using Row = V[kVectors];
  using StripRow = V[kStripVectors];

  const StripRow* weights[kStrips];  // each has a row for every term
  int64_t depth, vectors;
  const A* const* sources;  // each pixel's terms,
  int64_t start;            // from this offset on
  const int64_t* places;    // or, unless this is null, each at its own
  Row* sums;                // from the first pixel of a call on
  bool continues;           // adds to the sums, and doesn't start them

  // Fetched while multiplying, since these addresses jump too far for the CPU to foresee.
  const int64_t* targets;      // for each pixel, the offset of a run to be used
  const A* written[3];         // in these, up to the first null,
  int64_t strip_step;          // and from there to the next strip's
  const A* upcoming[kStrips];  // the next chunk of the weight,
  int64_t upcoming_stride;     // in runs this far apart

  // Whether it pays, by a sample, and changes nothing.
  bool should_skip_zeros(int64_t pixels) const {
    constexpr int kSamples = 7;
    if (places || depth < kDepth || vectors % kStripVectors) return false;
    int terms = 0;
    for (int i = 0; i < kSamples; ++i) {
      const int64_t pixel = pixels * (2 * i + 1) / (2 * kSamples);
      terms += std::popcount(vectors == kVectors ? nonzeros<1>(pixel) : nonzeros<kStrips>(pixel));
    }
    return terms < densest(vectors == kVectors) * kSamples * kDepth && has_finite_weights();
  }

  void multiply(int64_t begin, int64_t end, bool skips_zeros) const {
    // It takes eight sums to keep the multipliers busy. If one pixel has too few, two go together. They skip only
    // the zeros that they share, but with neighbours that is most.
    if (skips_zeros && vectors == kVectors) return add_nonzero_terms<1, kVectors>(*this, begin, end);
    if (skips_zeros) return add_nonzero_terms<kStrips, kStripVectors>(*this, begin, end);
    for (int64_t j = 0; j < vectors; j += 4)
      unrolled<4>([&](auto less) MABN_ALWAYS {
        constexpr int Vectors = 4 - less, Rows = std::min(2 * kRegisterRows / Vectors, 6);
        if (std::min<int64_t>(vectors - j, 4) == Vectors) add_every_term<Rows, Vectors>(*this, j, begin, end);
      });
  }

 private:
  // Skipping needs a load for nearly every product, and repays that below this share of terms. A Xeon's 512-bit
  // multipliers outrun its loads the most, unless two pixels share those.
  static double densest([[maybe_unused]] bool is_alone) {
#ifdef __AVX512F__
    if (is_alone && __builtin_cpu_is("intel")) return 0.55;
#endif
    return 0.75;
  }

  // Zero times any other is NaN.
  bool has_finite_weights() const {
    constexpr int kSums = 8;
    V sums[kSums] = {};
    for (int strip = 0; strip < vectors / kStripVectors; ++strip)
      for (const V *w = weights[strip][0], *end = w + kDepth * kStripVectors; w < end; w += kSums)
        unrolled<kSums>([&](int j) MABN_ALWAYS { sums[j] += w[j]; });
    unrolled<kSums - 1>([&](int j) MABN_ALWAYS { sums[0] += sums[j + 1]; });
    return !nonzero_lanes(sums[0] - sums[0]);
  }

  template <int Rows, int Vectors>
  static MABN_INLINE void each(const auto& visit) {
    unrolled<Rows * Vectors>([&](int n) MABN_ALWAYS { visit(n / Vectors, n % Vectors); });
  }

  MABN_INLINE const A* x(int64_t pixel) const { return opaque(sources[pixel] + start); }

  static MABN_INLINE uint64_t nonzero_lanes(V v) {
#ifdef __AVX512F__
    if constexpr (sizeof(A) == 4) return _mm512_cmp_ps_mask((__m512)v, __m512{}, _CMP_NEQ_UQ);  // spares two moves
#endif
    return to_bits<kLanes<A>>(v != 0);
  }

  // The terms that any of these pixels has.
  template <int Rows>
  MABN_INLINE uint64_t nonzeros(int64_t first) const {
    using Bits = decltype(V{} == V{});
    uint64_t bits = 0;
    for (int i = 0; i < kDepth; i += kLanes<A>) {
      Bits any{};  // of two values' bits, which are those of a zero only if both are
      unrolled<Rows>([&](int r) MABN_ALWAYS { any |= load_raw<Bits>(x(first + r) + i); });
      bits |= nonzero_lanes((V)any) << i;
    }
    return bits;
  }

  template <int Locality>
  static MABN_INLINE void prefetch_run(const A* run) {
    for (int at = 0; at < 256; at += kCacheLine)
      __builtin_prefetch(reinterpret_cast<const char*>(run) + at, 0, Locality);
  }

  MABN_INLINE void prefetch(int64_t pixel, int strip) const {
    if (!places && strip == 0) prefetch_run<3>(x(pixel + kAhead));
    for (int i = 0; i < 3 && written[i]; ++i) prefetch_run<2>(opaque(written[i] + targets[pixel] + strip * strip_step));
    if (pixel < kDepth) prefetch_run<2>(opaque(upcoming[strip] + pixel * upcoming_stride));
  }

  // These take the chunk by value, so that the compiler knows that no store changes it.
  template <int Rows, int Vectors>
  [[gnu::noinline]] static void add_nonzero_terms(Chunk c, int64_t first, int64_t end) {
    uint64_t next = c.nonzeros<Rows>(first);
    for (; first + Rows <= end; first += Rows, c.sums = opaque(c.sums + Rows)) {
      const A* x[Rows];
      unrolled<Rows>([&](int r) MABN_ALWAYS { x[r] = c.x(first + r); });
      uint64_t bits = std::exchange(next, c.nonzeros<Rows>(first + Rows));
      each<Rows, Vectors / kStripVectors>([&](int r, int strip) MABN_ALWAYS { c.prefetch(first + r, strip); });
      V sums[Rows][Vectors] = {};
      if (c.continues) each<Rows, Vectors>([&](int r, int j) MABN_ALWAYS { sums[r][j] = c.sums[r][j]; });
      for (; bits; bits &= bits - 1) {
        const unsigned i = std::countr_zero(bits);
        each<Vectors / kStripVectors, kStripVectors>([&](int strip, int j) MABN_ALWAYS {
          const V w = Rows > 1 ? in_register(c.weights[strip][i][j]) : c.weights[strip][i][j];
          unrolled<Rows>([&](int r) MABN_ALWAYS { sums[r][strip * kStripVectors + j] += x[r][i] * w; });
        });
      }
      each<Rows, Vectors>([&](int r, int j) MABN_ALWAYS { c.sums[r][j] = sums[r][j]; });
    }
    if constexpr (Rows > 1)
      if (first < end) add_nonzero_terms<1, Vectors>(c, first, end);
  }

  template <int Rows, int Vectors>
  [[gnu::noinline]] static void add_every_term(Chunk c, int64_t vector, int64_t first, int64_t end) {
    for (; first + Rows <= end; first += Rows, c.sums += Rows) {
      const A* x[Rows];
      unrolled<Rows>([&](int r) MABN_ALWAYS { x[r] = c.x(first + r); });
      if (vector % kStripVectors == 0)
        for (int r = 0; r < Rows; ++r) c.prefetch(first + r, vector / kStripVectors);
      V sums[Rows][Vectors] = {};
      V* kept = opaque(*c.sums + vector);
      if (c.continues) each<Rows, Vectors>([&](int r, int j) MABN_ALWAYS { sums[r][j] = kept[r * kVectors + j]; });
      const auto add = [&](int64_t place, const V* w) MABN_ALWAYS {
        each<Rows, Vectors>([&](int r, int j) MABN_ALWAYS { sums[r][j] += x[r][place] * w[j]; });
      };
      const V* w = c.weights[vector / kStripVectors][0] + vector % kStripVectors;
      int64_t i = 0;
      if (c.places) {
#pragma GCC unroll 1
        for (; i < c.depth; ++i, w += kStripVectors) add(c.places[i], w);
      }
#pragma GCC unroll 1
      for (; i + 4 <= c.depth; i += 4, w = opaque(w + 4 * kStripVectors))
        unrolled<4>([&](int u) MABN_ALWAYS { add(i + u, w + u * kStripVectors); });
#pragma GCC unroll 1
      for (; i < c.depth; ++i, w += kStripVectors) add(i, w);
      each<Rows, Vectors>([&](int r, int j) MABN_ALWAYS { kept[r * kVectors + j] = sums[r][j]; });
    }
    if constexpr (Rows > 1)
      if (first < end) add_every_term<(Rows > 3 ? 2 : 1), Vectors>(c, vector, first, end);
  }
};

}  // namespace mabn::cpu
