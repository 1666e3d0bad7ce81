// The convolutions work on rows in the cache, one for each pixel. This fills them from a batch in either layout.
#pragma once

#include <algorithm>

#include "convolution.h"
#include "panels.h"

namespace mabn::cpu {

// The first `count` lanes, or all of them. The rest are zero, and their memory isn't touched.
template <class A>
MABN_INLINE Lanes<A> load_first(const A* from, int64_t count) {
  if (count >= kLanes<A>) [[likely]] return load_raw<Lanes<A>>(from);
#if defined(__AVX512F__)
  return (Lanes<A>)_mm512_maskz_loadu_epi32((1u << count * sizeof(A) / 4) - 1, from);
#elif defined(__AVX2__)
  const auto wanted = Vector<int, 8>{0, 1, 2, 3, 4, 5, 6, 7} < int(count * sizeof(A) / 4);
  return (Lanes<A>)_mm256_maskload_ps(reinterpret_cast<const float*>(from), (__m256i)wanted);
#else
  Lanes<A> v{};
  for (int lane = 0; lane < count; ++lane) v[lane] = from[lane];
  return v;
#endif
}

template <class A>
MABN_INLINE void store_first(A* to, Lanes<A> v, int64_t count) {
  if (count >= kLanes<A>) [[likely]] return store_raw(to, v, false);
#ifdef __AVX512F__
  _mm512_mask_storeu_epi32(to, (1u << count * sizeof(A) / 4) - 1, (__m512i)v);
#else
  for (int lane = 0; lane < kLanes<A> - 1; ++lane)  // AMD's masked stores are slower than this
    if (lane < count) to[lane] = v[lane];
#endif
}

// to[j][i] = from[i][j], for up to a vector's lanes of each. Zeros complete each vector written.
template <class A>
MABN_INLINE void transpose_square(const A* from, int64_t from_stride, int64_t rows, int64_t columns, A* to,
                                  int64_t to_stride) {
  constexpr int N = kLanes<A>;
  Lanes<A> square[N];
  if (rows >= N && columns >= N) {
    unrolled<N>([&](int i) MABN_ALWAYS { square[i] = load_raw<Lanes<A>>(from), from = opaque(from + from_stride); });
  } else {
    unrolled<N>([&](int i)
                    MABN_ALWAYS { square[i] = i < rows ? load_first(from + i * from_stride, columns) : Lanes<A>{}; });
  }
  transpose<A>(square);
  unrolled<N>([&](int j) MABN_ALWAYS {
    if (j < columns) store_raw(to, square[j], false), to = opaque(to + to_stride);
  });
}

// Row i gets pixel i's channels, and zeros up to a whole vector.
template <class A>
[[gnu::noinline]] void read_rows(const Images& x, const Patch patch, A* rows, int64_t row_stride) {
  constexpr int N = kLanes<A>;
  const A* from = static_cast<const A*>(x.data) + x.offset(patch.image, patch.pixel, patch.channel);
  if (x.channels_last) {
    const int64_t stride = patch.step * x.channels;
    for (int64_t i = 0; i < patch.pixels; ++i, from += stride, rows += row_stride)
      for (int64_t c = 0; c < patch.channels; c += N)
        store_raw(rows + c, load_first(from + c, patch.channels - c), false);
    return;
  }
  const int64_t plane = x.pixels();
  for (int64_t c = 0; c < patch.channels; c += N)
    for (int64_t i = 0; i < patch.pixels; i += N)
      transpose_square(from + c * plane + i, plane, patch.channels - c, patch.pixels - i, rows + i * row_stride + c,
                       row_stride);
}

}  // namespace mabn::cpu
