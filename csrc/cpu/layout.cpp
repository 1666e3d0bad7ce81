// Between NCHW and channels last, several times as fast as torch's strided copy.
#include <algorithm>

#include "convolution.h"
#include "kernels.h"
#include "panels.h"

namespace mabn::cpu {
namespace {

constexpr int64_t kSide = 64;  // of a piece of work
constexpr int64_t kGrain = 8;  // pieces below which a second thread doesn't pay

// `from` and `to` point to the piece's corner in their matrices.
template <class A>
void transpose_piece(const Transpose job, const A* from, A* to, int64_t rows, int64_t columns) {
  constexpr int N = kLanes<A>;
  if (rows < N || columns < N) {
    for (int64_t r = 0; r < rows; ++r)
      for (int64_t c = 0; c < columns; ++c) to[c * job.rows + r] = from[r * job.columns + c];
    return;
  }
  for (int64_t left = 0; left < columns; left += N)
    for (int64_t top = 0; top < rows; top += N) {
      const int64_t r = std::min(top, rows - N), c = std::min(left, columns - N);  // the last squares overlap
      Lanes<A> square[N];
      unrolled<N>([&](int i) MABN_ALWAYS { square[i] = load_raw<Lanes<A>>(from + (r + i) * job.columns + c); });
      transpose<A>(square);
      unrolled<N>([&](int i) MABN_ALWAYS { store_raw(to + (c + i) * job.rows + r, square[i], false); });
    }
}

template <class A>
void launch(const Transpose& job) {
  const int64_t down = (job.rows + kSide - 1) / kSide, across = (job.columns + kSide - 1) / kSide;
  parallel_for(job.matrices * down * across, kGrain, [&](int64_t begin, int64_t end) {
    for (int64_t piece = begin; piece < end; ++piece) {
      const int64_t start = piece / (down * across) * job.rows * job.columns;
      const int64_t r = piece % down * kSide, c = piece / down % across * kSide;
      transpose_piece(job, static_cast<const A*>(job.from) + start + r * job.columns + c,
                      static_cast<A*>(job.to) + start + c * job.rows + r, std::min(kSide, job.rows - r),
                      std::min(kSide, job.columns - c));
    }
  });
}

}  // namespace

void run(const Transpose& job) { job.is_double ? launch<double>(job) : launch<float>(job); }

}  // namespace mabn::cpu
