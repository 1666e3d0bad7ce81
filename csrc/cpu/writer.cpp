#include "writer.h"

#include <cmath>

namespace mabn::cpu {
namespace {

// Every patch must be whole cache lines. The narrowest is a panel.
template <class A>
constexpr bool kMayStream = kPanel<A> * sizeof(A) >= kCacheLine;

// One call's addresses, each at the patch's first pixel and channel.
template <class A>
struct Transfer {
  const A *rows, *offset, *scale, *shift, *residual;
  A *y, *sums;
  uint8_t* mask;
  int64_t row_stride, y_stride, mask_stride, pixels, channels;
  Activation activation;
  bool streams;
};

// A vector's bits, from bit `first` of a line on. No byte is written beyond the `left` that remain.
template <int N>
MABN_INLINE void store_bits(uint8_t* line, uint64_t first, uint32_t bits, int64_t left) {
  uint8_t* byte = line + first / 8;
  *byte = N < 8 && first % 8 ? *byte | bits << first % 8 : bits;
  if (N > 8 && left > 8) byte[1] = bits >> 8;
}

template <class A, Activation::Kind Kind, bool ForBackward>
[[gnu::noinline]] void write_channels_last(const Transfer<A> t) {
  using V = Lanes<A>;
  constexpr int N = kLanes<A>;
  const Activation f{Kind, t.activation.slope};
  const auto store = [&](A* to, V v, int64_t left) MABN_ALWAYS {
    if (kMayStream<A> && t.streams) store_raw(to, v, true);
    else store_first(to, v, left);
  };
  for (int64_t i = 0; i < t.pixels; ++i) {
    const A* row = t.rows + i * t.row_stride;
    const auto write = [&](int64_t c, int64_t left) MABN_ALWAYS {
      const int64_t at = i * t.y_stride + c;
      const V sum = load_raw<V>(row + c);
      V z = sum * load_raw<V>(t.scale + c) + load_raw<V>(t.shift + c);
      if (t.residual) z += load_first(t.residual + at, left);
      store(t.y + at, activated(f, z), left);
      if constexpr (ForBackward) {
        if (t.sums) store(t.sums + at, sum + load_raw<V>(t.offset + c), left);
        if (t.mask) store_bits<N>(t.mask + i * t.mask_stride, c, to_bits<N>(passes(f, z)), left);
      }
    };
    int64_t c = 0;
    for (; !f.is_gated() && c + 2 * N <= t.channels; c += 2 * N) write(c, N), write(c + N, N);
    for (; c < t.channels; c += N) write(c, t.channels - c);
  }
}

template <class A, Activation::Kind Kind>
[[gnu::noinline]] void write_planes(const Transfer<A> t) {
  constexpr int N = kLanes<A>;
  const Activation f{Kind, t.activation.slope};
  for (int64_t first = 0; first < t.channels; first += N)
    for (int64_t i = 0; i < t.pixels; i += N) {
      alignas(kCacheLine) A square[N][N];
      transpose_square(t.rows + i * t.row_stride + first, t.row_stride, t.pixels - i, N, square[0], N);
      for (int64_t c = first; c < std::min(first + N, t.channels); ++c) {
        const int64_t at = c * t.y_stride + i;
        Lanes<A> z = load_raw<Lanes<A>>(square[c - first]) * t.scale[c] + t.shift[c];
        if (t.residual) z += load_first(t.residual + at, t.pixels - i);
        store_first(t.y + at, activated(f, z), t.pixels - i);
      }
    }
}

template <class A>
bool should_stream(const Convolution& job) {
  const int64_t line = job.y.channels * sizeof(A);
  return kMayStream<A> && job.y.channels_last && job.y.count * job.y.pixels() * line >= stream_bytes() &&
         line % kCacheLine == 0 && on_cache_lines(job.y.data, job.finish.sums);
}

}  // namespace

template <class A>
Writer<A>::Writer(const Convolution& job, int64_t shares)
    : streams(should_stream<A>(job)),
      touched(job.finish.sink ? job.finish.sink->touched
              : streams       ? Touched{job.finish.residual}
                              : Touched{job.finish.residual, job.y.data, job.finish.sums}),
      y_(job.y),
      finish_(job.finish),
      width_(job.y.channels + kLanes<A>),
      coefficients_((1 + 2 * finish_.domains) * width_),
      moments_(job, shares) {
  if (finish_.sink) {
    finish_.sink->open(shares);
    return;
  }
  const Normaliser norm = finish_.norm;
  const auto read = [&](Table table, int64_t domain, int64_t c) {
    return table.data ? load_first(static_cast<const A*>(table.data) + domain * table.stride + c, y_.channels - c)
                      : Lanes<A>{};
  };
  for (int64_t c = 0; c < y_.channels; c += kLanes<A>) {
    const Lanes<A> offset = read(finish_.offset, 0, c);
    store_raw(coefficients_.data() + c, offset, false);
    Lanes<A> s{};
    for (int64_t d = 0; d < finish_.domains; ++d) {
      if (norm.var.data && (d == 0 || norm.var.stride)) {
        s = read(norm.var, d, c) + A(norm.eps);
        for (int lane = 0; lane < kLanes<A>; ++lane) s[lane] = 1 / std::sqrt(s[lane]);
      }
      // Centring first would save no digits: a sum's own rounding is relative to its mean too.
      const Lanes<A> scale = norm.var.data ? read(norm.weight, d, c) * s : Lanes<A>{} + 1;
      A* row = coefficients_.data() + (1 + 2 * d) * width_ + c;
      store_raw(row, scale, false);
      store_raw(row + width_, (offset - read(norm.mean, d, c)) * scale + read(finish_.bias, d, c), false);
    }
  }
}

template <class A>
void Writer<A>::write(const A* rows, int64_t row_stride, const Patch& patch, Progress& progress) {
  if (finish_.sink) return finish_.sink->take(rows, row_stride, patch, progress.share);
  const int64_t at = y_.offset(patch.image, patch.pixel, patch.channel), mask_bytes = divide_up(y_.channels, 8);
  const auto from = [](auto* start, int64_t offset) { return start ? start + offset : nullptr; };
  const A* offset = coefficients_.data() + patch.channel;
  if (finish_.moments) moments_.add(rows, row_stride, offset, patch, progress);
  const A* scale = offset + (1 + 2 * (finish_.domain ? finish_.domain[patch.image] : 0)) * width_;
  const Transfer<A> t{
      rows, offset, scale, scale + width_, from(static_cast<const A*>(finish_.residual), at),
      static_cast<A*>(y_.data) + at, from(static_cast<A*>(finish_.sums), at),
      from(finish_.mask, (patch.image * y_.pixels() + patch.pixel) * mask_bytes + patch.channel / 8),
      row_stride, y_.channels_last ? patch.step * y_.channels : y_.pixels(), patch.step * mask_bytes,
      patch.pixels, patch.channels, finish_.activation, streams};
  unrolled<Activation::kCount>([&](auto i) MABN_ALWAYS {
    constexpr auto kind = Activation::Kind(int{i});
    if (kind != t.activation.kind) return;
    if (!y_.channels_last) write_planes<A, kind>(t);
    else if (t.sums || t.mask) write_channels_last<A, kind, true>(t);
    else write_channels_last<A, kind, false>(t);
  });
}

template class Writer<float>;
template class Writer<double>;

}  // namespace mabn::cpu
