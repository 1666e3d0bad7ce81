// The operations of operations.cuh for a gated activation, whose derivatives work z out again.
//
// They are kernels of their own, so that their registers don't weigh on the others. The formulas are long,
// so all kernels call one copy of each.
#pragma once

#include "operations.cuh"

namespace mabn::cuda {

template <class A>
__device__ __attribute__((noinline)) A gated_value(Activation::Kind kind, A z) {
  return gated({kind}, z).value;
}

template <class A>
__device__ __attribute__((noinline)) A gated_gradient(Activation::Kind kind, A z, A dy) {
  return chained({kind}, z, dy, gated({kind}, z).first);
}

template <class A>
__device__ __attribute__((noinline)) Curved<A> gated_curve(Activation::Kind kind, A z, A dy, A t) {
  return curved({kind}, z, dy, t);
}

template <class A>
struct TablesWithBias : Tables<A> {
  Table bias;

  template <int N>
  __device__ __forceinline__ void read(int64_t domain, int64_t channel, Coefficients<A> (&k)[N]) const {
    Tables<A>::read(domain, channel, k);
#pragma unroll
    for (int c = 0; c < N; ++c) k[c].bias = __ldg(this->row(bias, domain, channel) + c);
  }
};

// The inputs start with x and the residual.
template <class A, int Inputs, int Outputs>
struct Gated : Streams<Inputs, Outputs, void> {
  static constexpr bool kIsGated = true;
  TablesWithBias<A> tables;
  Activation::Kind kind;

  static __device__ __forceinline__ A z(const Coefficients<A>& k, const A* in) {
    return normalised(in[0] - k.mean, k.scale, k.bias) + in[1];
  }
};

// With the sums of a weight's and a bias's gradient.
template <class A, int Inputs, int Outputs>
struct GatedGradient : Gated<A, Inputs, Outputs> {
  using Tally = Pair<A>;
  using Sum = Pair<A>;
  void *weighted, *plain;

  MABN_INLINE bool wants_sums() const { return weighted; }

  __device__ __forceinline__ void finish(int64_t domain, int64_t channel, int64_t entry, const Sum& sum) const {
    static_cast<A*>(weighted)[entry] = sum.first * this->tables.s(domain, channel);
    static_cast<A*>(plain)[entry] = sum.second;
  }
};

template <class A>
struct GatedForwardOperation : Gated<A, 2, 1> {
  using Tally = Nothing;
  using Sum = Nothing;

  explicit GatedForwardOperation(const Forward& job)
      : Gated<A, 2, 1>{{{job.x, job.residual}, {job.y}}, {{job.norm}, job.bias}, job.activation.kind} {}

  __device__ __forceinline__ void apply(const Coefficients<A>& k, const A* in, bool&, A* out, Tally&) const {
    out[0] = gated_value(this->kind, this->z(k, in));
  }
};

template <class A>
struct GatedBackwardOperation : GatedGradient<A, 3, 2> {
  explicit GatedBackwardOperation(const Backward& job)
      : GatedGradient<A, 3, 2>{{{{job.x, job.derivative.residual, job.dy}, {job.dx, job.dresidual}},
                                {{job.norm, job.p, job.q, job.share}, job.derivative.bias},
                                job.derivative.activation.kind},
                               job.dweight, job.dbias} {}

  __device__ __forceinline__ void apply(const Coefficients<A>& k, const A* in, bool& live, A* out,
                                        Pair<A>& tally) const {
    const A g = gated_gradient(this->kind, this->z(k, in), in[2]), centred = in[0] - k.mean;
    out[0] = pulled_back(g, k.scale, this->tables.p.data ? centred : A(0), k.slope, k.shift);
    out[1] = g;
    if (live) tally.merge({g * centred, g});
  }
};

// With t = weight * s * u + v + p * h + q and c = f''(z) * dy * t:  d_dy = m * t;  d_x = p * s * g + weight * s * c;
// d_residual = c;  d_weight = sum(s * g * u + c * h);  d_bias = sum(c).  Up to eight passes.
template <class A>
struct GatedDoubleBackwardOperation : GatedGradient<A, 5, 3> {
  explicit GatedDoubleBackwardOperation(const DoubleBackward& job)
      : GatedGradient<A, 5, 3>{
            {{{job.x, job.derivative.residual, job.dy, job.u, job.v}, {job.d_dy, job.d_x, job.d_residual}},
             {{job.norm, job.p, job.q}, job.derivative.bias},
             job.derivative.activation.kind},
            job.d_weight,
            job.d_bias} {}

  __device__ __forceinline__ void apply(const Coefficients<A>& k, const A* in, bool& live, A* out,
                                        Pair<A>& tally) const {
    const A centred = in[0] - k.mean, u = in[3], t = pulled_back(u, k.scale, centred, k.slope, k.shift) + in[4];
    const auto [g, d_dy, c] = gated_curve(this->kind, this->z(k, in), in[2], t);
    out[0] = d_dy, out[1] = g * k.slope + c * k.scale, out[2] = c;
    if (live) tally.merge({g * u + c * centred, c});
  }
};

}  // namespace mabn::cuda
