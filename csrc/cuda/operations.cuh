// What each operator does to one element, in arithmetic type A. sweep.cuh supplies the loop.
//
// With s = 1 / sqrt(var + eps), h = (x - mean) * s, z = weight * h + bias + residual, m = f'(z) and g = m * dy.
// A pass is one read or write of a whole activation. An absent input arrives as zero. These serve the
// piecewise-linear activations, and gated.cuh the others.
#pragma once

#include <type_traits>

#include "../common/formulas.h"

namespace mabn::cuda {

// The activations that an operation reads and writes. Any may be null.
template <int Inputs, int Outputs, class Mask>
struct Streams {
  static constexpr int kInputs = Inputs, kOutputs = Outputs;
  static constexpr bool kReadsMask = std::is_same_v<Mask, const uint8_t>, kWritesMask = std::is_same_v<Mask, uint8_t>;
  static constexpr bool kIsGated = false;
  const void* in[Inputs];
  void* out[Outputs > 2 ? Outputs : 2];
  Mask* mask;
};

template <class A>
struct Coefficients {
  A mean, scale, slope, shift, bias;
};

template <class A>
struct Tables {
  Normaliser norm;
  Table p, shift, share;

  __device__ __forceinline__ A s(int64_t domain, int64_t channel) const {
    return inverse_deviation(*row(norm.var, domain, channel));
  }

  // For N channels from `channel` on. No load waits for another.
  template <int N>
  __device__ __forceinline__ void read(int64_t domain, int64_t channel, Coefficients<A> (&k)[N]) const {
    A var[N];
#pragma unroll
    for (int c = 0; c < N; ++c) {
      var[c] = __ldg(row(norm.var, domain, channel) + c);
      k[c] = {__ldg(row(norm.mean, domain, channel) + c), __ldg(row(norm.weight, domain, channel) + c)};
      if (p.data) k[c].slope = __ldg(row(p, domain, channel) + c);
      if (shift.data) k[c].shift = __ldg(row(shift, domain, channel) + c);
    }
#pragma unroll
    for (int c = 0; c < N; ++c) {
      const A s = inverse_deviation(var[c]);
      k[c].scale *= s;
      if (p.data) k[c].slope *= s;
    }
    if (!share.data) return;
#pragma unroll
    for (int c = 0; c < N; ++c) {
      const A factor = -k[c].scale * __ldg(row(share, domain, channel) + c);
      k[c].slope *= factor, k[c].shift *= factor;
    }
  }

  static __device__ __forceinline__ const A* row(const Table& table, int64_t domain, int64_t channel) {
    return static_cast<const A*>(table.data) + domain * table.stride + channel;
  }

  __device__ __forceinline__ A inverse_deviation(A var) const {
    if constexpr (std::is_same_v<A, float>) return rsqrtf(var + float(norm.eps));
    else return rsqrt(var + norm.eps);
  }
};

// An operation has a Tally, which one thread keeps for one channel, and which ends as a Sum that can
// be merged with other threads'. Both start as zeros.
struct Nothing {};

template <class A>
struct alignas(2 * sizeof(A)) Pair {
  A first, second;

  __device__ __forceinline__ Pair sum() const { return *this; }
  __device__ __forceinline__ void merge(const Pair& other) { first += other.first, second += other.second; }
};

// y = f(z). Two passes, or three with a residual. `passes` and `rectified` are spelt with bounds here, which
// costs each element fewer instructions than testing the kind. No value reaches a bound of NaN.
template <class A>
struct ForwardOperation : Streams<2, 1, uint8_t> {
  using Tally = Nothing;
  using Sum = Nothing;
  Tables<A> tables;
  Activation f;
  A floor, ceiling;

  explicit ForwardOperation(const Forward& job)
      : Streams{{job.x, job.residual}, {job.y}, job.mask},
        tables{job.norm, {}, job.bias},
        f(job.activation),
        floor(f.kind == Activation::None ? NAN : 0),
        ceiling(f.kind == Activation::Relu6 ? 6 : NAN) {}

  __device__ __forceinline__ void apply(const Coefficients<A>& k, const A* in, bool& m, A* out, Tally&) const {
    const A z = normalised(in[0] - k.mean, k.scale, k.shift) + in[1];
    const bool is_low = z <= floor, is_high = z >= ceiling;
    m = !is_low & !is_high & ((f.kind == Activation::Relu) | (z == z));
    out[0] = is_low ? leaked(f, z) : is_high ? ceiling : z;
  }
};

// dx = weight * s * g + p * h + q;  dresidual = g;  dweight = sum(g * h);  dbias = sum(g).
// Two passes for the sums alone, four for everything.
template <class A>
struct BackwardOperation : Streams<2, 2, const uint8_t> {
  using Tally = Pair<A>;
  using Sum = Pair<A>;
  Tables<A> tables;
  Activation f;
  A *dweight, *dbias;

  explicit BackwardOperation(const Backward& job)
      : Streams{{job.dy, job.dweight || job.p.data ? job.x : nullptr}, {job.dx, job.dresidual}, job.derivative.mask},
        tables{job.norm, job.p, job.q, job.share},
        f(job.derivative.activation),
        dweight(static_cast<A*>(job.dweight)),
        dbias(static_cast<A*>(job.dbias)) {}

  __device__ __forceinline__ void apply(const Coefficients<A>& k, const A* in, bool& m, A* out, Tally& tally) const {
    const A g = m ? in[0] : leaked(f, in[0]), centred = in[1] - k.mean;
    // Without p, an infinite x must not reach dx as 0 * inf.
    out[0] = pulled_back(g, k.scale, tables.p.data ? centred : A(0), k.slope, k.shift);
    out[1] = g;
    tally.merge({g * centred, g});
  }

  MABN_INLINE bool wants_sums() const { return dweight; }

  __device__ __forceinline__ void finish(int64_t domain, int64_t channel, int64_t entry, const Sum& sum) const {
    dweight[entry] = sum.first * tables.s(domain, channel);
    dbias[entry] = sum.second;
  }
};

// d_dy = m * (weight * s * u + v + p * h + q);  d_x = p * s * g;  d_weight = s * sum(g * u).
// Up to six passes.
template <class A>
struct DoubleBackwardOperation : Streams<4, 2, const uint8_t> {
  using Tally = Pair<A>;
  using Sum = Pair<A>;
  Tables<A> tables;
  Activation f;
  A* d_weight;

  explicit DoubleBackwardOperation(const DoubleBackward& job)
      : Streams{{job.d_x || job.d_weight ? job.dy : nullptr, job.d_dy && job.p.data ? job.x : nullptr, job.u,
                 job.d_dy ? job.v : nullptr},
                {job.d_dy, job.d_x},
                job.derivative.mask},
        tables{job.norm, job.p, job.q},
        f(job.derivative.activation),
        d_weight(static_cast<A*>(job.d_weight)) {}

  __device__ __forceinline__ void apply(const Coefficients<A>& k, const A* in, bool& m, A* out, Tally& tally) const {
    const A g = m ? in[0] : leaked(f, in[0]), centred = in[1] - k.mean, u = in[2], v = in[3];
    const A t = pulled_back(u, k.scale, centred, k.slope, k.shift) + v;
    out[0] = m ? t : leaked(f, t);
    out[1] = g * k.slope;
    tally.first += g * u;
  }

  MABN_INLINE bool wants_sums() const { return d_weight; }

  __device__ __forceinline__ void finish(int64_t domain, int64_t channel, int64_t entry, const Sum& sum) const {
    d_weight[entry] = sum.first * tables.s(domain, channel);
  }
};

// Mean and biased variance in one pass. A thread sums its few values about the first of them, so a
// large mean cannot cancel the variance, and an outlier spoils no more than its own share. Threads
// merge by Chan's formula, with the mean alone in fp64, which is slow on most cards.
template <class A>
struct StatisticsOperation : Streams<1, 0, void> {
  struct alignas(16) Sum {
    double mean;
    A count, squares;  // about the mean

    __device__ __forceinline__ void merge(const Sum& other) {
      if (count == 0) {
        *this = other;
      } else if (other.count > 0) {
        const A gap = other.mean - mean, move = gap * (other.count / (count + other.count));
        *this = {mean + move, count + other.count, squares + other.squares + gap * move * count};
      }
    }
  };

  struct Tally {
    A count, pivot, offsets, squares;

    __device__ __forceinline__ Sum sum() const {
      const A offset = offsets / (count > 0 ? count : A(1));
      return {double(pivot) + offset, count, squares - offsets * offset};
    }
  };

  struct {
    __device__ __forceinline__ void read(int64_t, int64_t, Coefficients<A>*) const {}
  } tables{};
  Statistics job;

  explicit StatisticsOperation(const Statistics& job) : Streams{{job.x}, {}, nullptr}, job(job) {}

  __device__ __forceinline__ void apply(const Coefficients<A>&, const A* in, bool& live, A*, Tally& tally) const {
    if (!live) return;
    const A pivot = tally.count == 0 ? in[0] : tally.pivot, offset = in[0] - pivot;
    tally = {tally.count + 1, pivot, tally.offsets + offset, tally.squares + offset * offset};
  }

  MABN_INLINE bool wants_sums() const { return true; }

  __device__ __forceinline__ void finish(int64_t, int64_t, int64_t entry, const Sum& sum) const {
    record<A>(job, entry, sum.count, sum.mean, sum.count == 0 || sum.squares < 0 ? A(0) : sum.squares / sum.count);
  }
};

}  // namespace mabn::cuda
