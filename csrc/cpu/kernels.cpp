// With s = 1 / sqrt(var + eps), h = (x - mean) * s, z = weight * h + bias + residual, m = f'(z) and g = m * dy.
// Each kernel is one sweep (see sweep.h); a pass is one read or write of a whole activation.
#include "kernels.h"

#include "../common/formulas.h"
#include "coefficients.h"
#include "gated.h"
#include "sweep.h"

namespace mabn::cpu {
namespace {

// y = f(z). Two passes, or three with a residual.
template <class T, class A = Wide<T>>
void compute(const Forward& job) {
  const Coefficients<A> k(job.problem, job.norm, {}, {}, job.bias);
  const A *mean = k.mean, *scale = k.scale, *bias = k.shift;
  const bool may_stream = on_cache_lines(job.y) && job.y != job.x;  // in place, its lines have just been read
  const auto sweep_with = [&](auto activate) {
    sweep<T, A>(job.problem, false, may_stream, [=] BODY(at) {
      auto z = normalised(at.read(job.x) - at.coefficient(mean), at.coefficient(scale), at.coefficient(bias));
      if (job.residual) z = z + at.read(job.residual);
      at.write(job.y, activate(at, z));
      return Terms<decltype(z)>{};
    });
  };
  with_inlined<T>(job.activation, sweep_with, [f = job.activation, mask = job.mask](const auto at, auto z) MABN_ALWAYS {
    if (f.kind == Activation::Relu) [[likely]] return at.rectify({Activation::Relu}, z, mask);
    if (f.kind == Activation::None) return z;
    if (f.kind == Activation::Relu6) return at.rectify({Activation::Relu6}, z, mask);
    if (f.kind == Activation::LeakyRelu) return at.rectify({Activation::LeakyRelu, f.slope}, z, mask);
    return gated_value({f.kind}, copied(z));
  });
}

// dx = weight * s * g + p * h + q;  dresidual = g;  dweight = sum(g * h);  dbias = sum(g).
// Two passes for the sums alone, four for everything, and one more if z needs the residual.
template <class T, class A = Wide<T>>
void compute(const Backward& job) {
  const Derivative m = job.derivative;
  const Coefficients<A> k(job.problem, job.norm, m.bias, job.p, job.q);
  if (job.share.data) k.weigh(job.problem, job.share);
  const A *mean = k.mean, *scale = k.scale, *slope = k.slope, *q = k.shift, *bias = k.bias;
  const bool shifted = job.p.data || job.q.data;
  const bool is_exact = !m.activation.is_gated() && m.activation.kind != Activation::LeakyRelu;
  const auto sweep_with = [&](auto times_derivative) {
    return sweep<T, A>(job.problem, job.dweight, on_cache_lines(job.dx, job.dresidual), [=] BODY(at) {
      const auto centred = at.read(job.x) - at.coefficient(mean);
      const auto z = [&]() MABN_ALWAYS {
        return normalised(centred, at.coefficient(scale), at.coefficient(bias)) + at.read(m.residual);
      };
      const auto g = times_derivative(at, z, at.read(job.dy));
      const auto sloped = job.p.data ? centred : decltype(centred){};  // or an infinite x gives 0 * inf
      if (job.dx)
        at.write(job.dx, shifted
                             ? pulled_back(g, at.coefficient(scale), sloped, at.coefficient(slope), at.coefficient(q))
                             : g * at.coefficient(scale));
      if (job.dresidual) at.write(job.dresidual, g, is_exact);
      return Terms<std::decay_t<decltype(g)>>{g * centred, g};
    });
  };
  const auto totals = with_inlined<T>(m.activation, sweep_with, [m](const auto at, const auto& z, auto dy) MABN_ALWAYS {
    if (m.mask) at.mask(m, dy);
    else if (m.activation.is_gated()) [[unlikely]] dy = copied(gated_gradient(m.activation, z(), copied(dy)));
    return dy;
  });
  for_each_total(job.problem, totals, [&](int64_t i, double weighted, double plain) {
    static_cast<A*>(job.dweight)[i] = weighted * k.s[i];
    static_cast<A*>(job.dbias)[i] = plain;
  });
}

// With t = weight * s * u + v + p * h + q and c = f''(z) * dy * t:  d_dy = m * t;  d_x = p * s * g + weight * s * c;
// d_residual = c;  d_weight = sum(s * g * u + c * h);  d_bias = sum(c).  Up to six passes, or eight with c.
template <class T, class A = Wide<T>>
void compute(const DoubleBackward& job) {
  const Derivative m = job.derivative;
  const Coefficients<A> k(job.problem, job.norm, m.bias, job.p, job.q);
  const A *mean = k.mean, *scale = k.scale, *slope = k.slope, *q = k.shift, *bias = k.bias;
  const bool aligned = on_cache_lines(job.d_dy, job.d_x, job.d_residual);
  const auto totals = sweep<T, A>(job.problem, job.d_weight, aligned, [=] BODY(at) {
    using Values = typename decltype(at)::Values;
    const Values dy = at.read(job.dy), u = at.read(job.u);
    const auto pulled = [&](Values centred) MABN_ALWAYS {
      return pulled_back(u, at.coefficient(scale), centred, at.coefficient(slope), at.coefficient(q)) + at.read(job.v);
    };
    if (m.activation.is_gated()) [[unlikely]] {
      const Values centred = at.read(job.x) - at.coefficient(mean);
      const Values z = normalised(centred, at.coefficient(scale), at.coefficient(bias)) + at.read(m.residual);
      const auto [g, d_dy, c] = gated_curve(m.activation, z, copied(dy), pulled(centred));
      if (job.d_dy) at.write(job.d_dy, d_dy);
      if (job.d_x) at.write(job.d_x, g * at.coefficient(slope) + c * at.coefficient(scale));
      if (job.d_residual) at.write(job.d_residual, c);
      return Terms<Values>{g * u + c * centred, c};
    }
    Values g = dy, t = pulled(at.read(job.d_dy && job.p.data ? job.x : nullptr) - at.coefficient(mean));
    at.mask(m, g, t);
    if (job.d_dy) at.write(job.d_dy, t);
    if (job.d_x) at.write(job.d_x, g * at.coefficient(slope));
    return Terms<Values>{g * u, {}};
  });
  for_each_total(job.problem, totals, [&](int64_t i, double weighted, double plain) {
    static_cast<A*>(job.d_weight)[i] = weighted * k.s[i];
    if (job.d_bias) static_cast<A*>(job.d_bias)[i] = plain;
  });
}

// Mean and biased variance in one pass. The sums are in fp64 and about a pivot, the first value of
// the domain and channel, so that a large mean cannot cancel the variance. 16-bit values leave fp64
// enough digits without.
template <class T, class A = Wide<T>>
void compute(const Statistics job) {
  constexpr bool kPivots = sizeof(T) > 2;
  const Problem& problem = job.problem;
  const int64_t channels = problem.channels, channel_stride = problem.channels_last ? 1 : problem.positions;
  std::vector<int64_t> counts(problem.domains);
  std::vector<double> pivots(problem.domains * channels);
  for (int64_t image = 0; image < problem.images && problem.positions > 0; ++image) {
    const int64_t domain = problem.domain ? problem.domain[image] : 0;
    const T* first = static_cast<const T*>(job.x) + image * channels * problem.positions;
    if (kPivots && counts[domain] == 0)
      for (int64_t c = 0; c < channels; ++c) pivots[domain * channels + c] = load<1>(first + c * channel_stride)[0];
    counts[domain] += problem.positions;
  }
  const auto totals = sweep<T, double, 2>(problem, true, false, [x = job.x, pivot = pivots.data()] BODY(at) {
    const auto offset = kPivots ? at.read(x) - at.coefficient(pivot) : at.read(x);
    return Terms<std::decay_t<decltype(offset)>>{offset, offset * offset};
  });
  for (int64_t d = 0; d < problem.domains; ++d) {
    const double count = std::max<int64_t>(counts[d], 1), *sums = totals.data() + 2 * d * channels;
    for (int64_t c = 0, i = d * channels; c < channels; ++c, ++i) {
      const double offset = sums[c] / count, var = sums[channels + c] / count - offset * offset;
      record<A>(job, i, count, pivots[i] + offset, std::max(var, 0.0));
    }
  }
}

template <class Job>
void dispatch(const Job& job) {
  switch (job.problem.dtype) {
    case Dtype::Float32: return compute<float>(job);
    case Dtype::Float64: return compute<double>(job);
    case Dtype::BFloat16: return compute<BFloat16>(job);
    case Dtype::Float16: return compute<Float16>(job);
  }
}

}  // namespace

void run(const Forward& job) { dispatch(job); }
void run(const Backward& job) { dispatch(job); }
void run(const DoubleBackward& job) { dispatch(job); }
void run(const Statistics& job) { dispatch(job); }

}  // namespace mabn::cpu
