// From each image's moments at one layer to each domain's gamma and beta, and back, for a CPU and a GPU.
// mabn_fast/kernels/blend.py has the same formula in plain PyTorch, and says what the tensors are.
//
// A Team serves one domain. It deals out the channels with each(count, work), always in the same way, adds up
// its members' values with sum(values), and has one member that leads(). No member reads what another wrote.
// A team of one pools the images for kRun channels at a time.
#pragma once

#include <cmath>

#include "problem.h"

#ifdef __CUDACC__
#define MABN_TEAM __device__ __forceinline__
#define MABN_UNROLL _Pragma("unroll")
#define MABN_SIMD
#else
#define MABN_TEAM inline
#define MABN_UNROLL
#define MABN_SIMD _Pragma("GCC unroll 1")  // or GCC unrolls the loop before it can vectorise it
#endif

namespace mabn {

template <class A, class Team>
class Blender {
  static constexpr int kRank = Blend::kRank, kFindings = Blend::kFindings;
  static constexpr A kTiny = 1e-12;

  // In the reference's units: the images' average mean and deviation, and the variance of each.
  struct Moments {
    A mean, deviation, mean_scatter, deviation_scatter;
  };

  struct Channel : Moments {
    A origin, unit, live, scatter, variance, root;
  };

  // What the blend does to a channel, and then the correction.
  struct Move {
    A weight, unit, progress, mean_left;
    A findings[kFindings], tamed[kFindings], pushes[2];
    A scale, shift;
  };

 public:
  MABN_TEAM Blender(const Blend& job, int64_t domain, const Team& team)
      : job(job), team(team), domain(domain), width(job.channels), learns(job.down != nullptr),
        first(!job.ends ? domain * job.images : domain ? within(job.ends[domain - 1], 0, job.images - 1) : 0),
        images(job.ends ? within(job.ends[domain], first + 1, job.images) - first : job.images) {}

  MABN_TEAM void forward() {
    measure();
    if (!job.new_gamma) return;
    team.each(width, [&](int64_t c) {
      const Channel k = channel(c, stored(job.moments, c));
      const Move move = moved(c, k);
      const A gamma = read(job.gamma, c, 1), moves_centre = (move.scale - 1) * (read(job.centre, c) - k.origin);
      at(job.new_gamma, 0, c) = gamma * move.scale;
      at(job.new_beta, 0, c) = read(job.beta, c) + gamma * (moves_centre + k.unit * move.shift) / deviation(c);
    });
  }

  // For a first batch. `job.scratch` holds each channel's cotangents between the two sweeps.
  MABN_TEAM void backward() {
    measure();
    constexpr int kWeight = 0, kEvidence = 1, kHidden = 2, kCoefficients = kHidden + kRank;
    A sums[kCoefficients + 2 * kFindings] = {};
    A* const d_down = learns ? static_cast<A*>(job.d_learned) + domain * job.learned_size() : nullptr;
    A* const d_up = learns ? d_down + 2 * width * job.rank : nullptr;

    team.each(width, [&](int64_t c) {
      const Channel k = channel(c, stored(job.moments, c));
      const Move move = moved(c, k);
      const A gamma = read(job.gamma, c, 1), d_beta = read(job.d_beta, domain * width + c) * gamma / deviation(c);
      const A d_shift = d_beta * k.unit;
      const A d_scale = read(job.d_gamma, domain * width + c) * gamma + d_beta * (read(job.centre, c) - k.origin) -
                        d_shift * k.mean;
      A d_log_scale = d_scale * move.scale, d_mean_left = d_shift;
      Moments d{-d_shift * move.scale};  // with the variance in the deviation's place
      if (learns) {
        const A d_moves[2] = {d_log_scale, d_shift};
        A d_findings[kFindings] = {};
        MABN_UNROLL for (int j = 0; j < 2; ++j) {
          const A d_sum = d_moves[j] * evidence * (1 - move.pushes[j] * move.pushes[j]);
          sums[kEvidence] += d_moves[j] * move.pushes[j];
          MABN_UNROLL for (int f = 0; f < kFindings; ++f) {
            sums[kCoefficients + 2 * f + j] += A(job.heed) * d_sum * move.tamed[f];
            d_findings[f] += A(job.heed) * d_sum * read(job.coefficients, 2 * f + j) * asinh_slope(move.findings[f]);
          }
          MABN_UNROLL for (int r = 0; r < kRank; ++r) {
            if (r >= job.rank) continue;
            sums[kHidden + r] += A(job.pace) * d_sum * read(job.up, (2 * r + j) * width + c);
            d_up[(2 * r + j) * width + c] = A(job.pace) * d_sum * hidden[r];
          }
        }
        const A d_left = move.findings[0] > 0 ? d_findings[0] : move.findings[1] < 0 ? d_findings[1] : 0;
        d_log_scale += d_left + d_findings[2], d_mean_left += d_findings[3] - d_findings[4];
        d.mean += d_findings[4];
        d.deviation = (d_left / 2 - d_findings[5] * move.findings[5] - d_findings[6] * move.findings[6]) / k.variance;
        d.mean_scatter = d_findings[5] / k.variance, d.deviation_scatter = d_findings[6] / k.variance;
      }
      const A d_progress = -d_mean_left * k.mean / (move.unit * (1 + move.unit));  // over its denominator
      const A d_square = (-d_log_scale / move.unit - d_progress * move.progress * (1 + 2 * move.unit)) / (2 * move.unit);
      const A d_weight = d_progress * k.root * (1 + k.root) + d_square * (k.variance - 1);
      sums[kWeight] += d_weight * (is_wary(k) ? 2 * weight : 1);
      d.mean += d_mean_left * (1 - move.progress);
      d.deviation += move.weight * (d_progress * (1 + 2 * k.root) / (2 * k.root) + d_square);
      store(job.scratch, c, d);
    });
    team.sum(sums);

    const A against = caution() * spread + kTiny, d_share = count > A(1.5) ? sums[kWeight] / (gap + against) : 0;
    const A d_gap = gap > 0 ? d_share * against / (gap + against) : 0, d_spread = -d_share * weight * caution();
    const A d_odds = sums[kEvidence] * (1 - evidence);
    const A d_far = d_gap + (learns ? d_odds * count / (count * far + threshold()) : 0);
    if (learns && team.leads()) {
      A* const rest = d_up + 2 * width * job.rank;
      MABN_UNROLL for (int i = 0; i < 2 * kFindings; ++i) rest[i] = sums[kCoefficients + i];
      rest[2 * kFindings] = -d_odds * evidence;
    }

    team.each(width, [&](int64_t c) {
      const Channel k = channel(c, stored(job.moments, c));
      const Moments given = job.d_moments ? stored(job.d_moments, c) : Moments{};
      Moments d = stored(job.scratch, c);
      const A share = k.live / lives, d_scatter = share * (d_spread / k.variance - d_gap / freedom());
      A d_variance = d.deviation + share * (d_far * (1 - 1 / k.root) - d_spread * k.scatter / k.variance / k.variance);
      d.mean += given.mean + share * d_far * 2 * k.mean;
      if (learns) {
        const A inputs[2] = {k.mean, std::log(k.root)};
        A d_inputs[2] = {};
        MABN_UNROLL for (int j = 0; j < 2; ++j) {
          const A tamed = std::asinh(inputs[j]);
          MABN_UNROLL for (int r = 0; r < kRank; ++r) {
            if (r >= job.rank) continue;
            d_inputs[j] += sums[kHidden + r] * read(job.down, (j * width + c) * job.rank + r);
            d_down[(j * width + c) * job.rank + r] = sums[kHidden + r] * tamed;
          }
        }
        d.mean += d_inputs[0] * asinh_slope(inputs[0]);
        d_variance += d_inputs[1] * asinh_slope(inputs[1]) / (2 * k.variance);
      }
      d.deviation = given.deviation + 2 * k.deviation * d_variance;
      d.mean_scatter += given.mean_scatter + d_scatter + d_variance;
      d.deviation_scatter += given.deviation_scatter + d_scatter + d_variance;

      const A factor = 1 / (k.unit * job.images * job.positions);
      A *const p = static_cast<A*>(job.pulls), *const q = p + job.domains * job.images * width;
      for (int64_t i = domain * job.images * width + c, n = 0; n < job.images; ++n, i += width) {
        const A root = root_of(read(job.var, i)), mean = (read(job.mean, i) - k.origin) / k.unit;
        const A d_root = d.deviation + 2 * d.deviation_scatter * (root / k.unit - k.deviation);
        p[i] = read(job.var, i) >= kTiny * kTiny ? factor * d_root / root : 0;
        q[i] = factor * (d.mean + 2 * d.mean_scatter * (mean - k.mean));
      }
    });
  }

 private:
  MABN_TEAM void measure() {
    constexpr int kLives = 0, kFar = 1, kScatter = 2, kSpread = 3, kBetween = 4, kHidden = 5;
    A sums[kHidden + kRank] = {};
    constexpr int kRun = Team::kRun;
    team.each(width / kRun, [&](int64_t run) { pool<kRun>(run * kRun); });
    if constexpr (kRun > 1) team.each(width % kRun, [&](int64_t rest) { pool<1>(width - 1 - rest); });
    team.each(width, [&](int64_t c) {
      const Channel k = channel(c, stored(job.moments, c));
      const A share = k.scatter / k.variance;
      sums[kLives] += k.live, sums[kScatter] += k.live * k.scatter;
      sums[kFar] += k.live * (k.mean * k.mean + (k.root - 1) * (k.root - 1));
      sums[kSpread] += share == share ? k.live * share : 0;
      sums[kBetween] += k.live * read(job.between, c) / (k.unit * k.unit);
      if (!learns) return;
      const A of_mean = std::asinh(k.mean), of_root = std::asinh(std::log(k.root));
      MABN_UNROLL for (int r = 0; r < kRank; ++r)
        if (r < job.rank)
          sums[kHidden + r] += of_mean * read(job.down, c * job.rank + r) + of_root * read(job.down, (width + c) * job.rank + r);
    });
    team.sum(sums);
    MABN_UNROLL for (int r = 0; r < kRank; ++r) hidden[r] = sums[kHidden + r];
    lives = sums[kLives] > 1 ? sums[kLives] : 1, count = job.ends ? images : job.seen * read(job.distinct, domain, 1);
    far = sums[kFar] / lives, spread = sums[kSpread] / lives;
    gap = far - sums[kScatter] / lives / freedom();
    if (gap < 0) gap = 0;  // a NaN stays, for the guard to find
    weight = gap / (gap + caution() * spread + kTiny) * (count > A(1.5));
    evidence = learns ? count * far / (count * far + threshold()) : 0;
    if (!team.leads()) return;
    A* const summary = static_cast<A*>(job.summary) + 2 * domain;
    summary[0] = gap, summary[1] = job.between ? sums[kBetween] / lives : spread;
  }

  // Stores the moments of N neighbouring channels: this batch's, with those before it.
  template <int N>
  MABN_TEAM void pool(int64_t c) const {
    const A* const mean = static_cast<const A*>(job.mean) + first * width + c;
    const A* const var = static_cast<const A*>(job.var) + first * width + c;
    // In fp64, and about the first image. A norm over tokens has thousands, which may be all but alike.
    double first_mean[N], first_root[N], means[N] = {}, roots[N] = {}, mean_squares[N] = {}, root_squares[N] = {};
    for (int n = 0; n < N; ++n) first_mean[n] = mean[n], first_root[n] = root_of(var[n]);
    for (int64_t i = width; i < images * width; i += width)
      MABN_SIMD for (int n = 0; n < N; ++n) {
        const double a = mean[i + n] - first_mean[n], b = root_of(var[i + n]) - first_root[n];
        means[n] += a, roots[n] += b, mean_squares[n] += a * a, root_squares[n] += b * b;
      }
    for (int n = 0; n < N; ++n, ++c) {
      const double each = 1.0 / images, inverse = 1 / std::sqrt(read(job.variance, c) + A(job.eps));
      const double square = inverse * inverse * each;
      const Moments m{A((first_mean[n] - read(job.origin, c) + means[n] * each) * inverse),
                      A((first_root[n] + roots[n] * each) * inverse),
                      A((mean_squares[n] - means[n] * means[n] * each) * square),
                      A((root_squares[n] - roots[n] * roots[n] * each) * square)};
      store(job.moments, c, job.before ? with_earlier(c, m) : m);
    }
  }

  MABN_TEAM Moments with_earlier(int64_t c, const Moments& m) const {
    const Moments old = stored(job.before, c);
    const A share = A(job.images) / job.seen, a = m.mean - old.mean, b = m.deviation - old.deviation;
    return {old.mean + share * a, old.deviation + share * b,
            (1 - share) * (old.mean_scatter + share * a * a) + share * m.mean_scatter,
            (1 - share) * (old.deviation_scatter + share * b * b) + share * m.deviation_scatter};
  }

  MABN_TEAM Channel channel(int64_t c, const Moments& m) const {
    const A known = read(job.variance, c), square = known + A(job.eps), scatter = m.mean_scatter + m.deviation_scatter;
    const A variance = m.deviation * m.deviation + scatter + A(job.eps) / square;
    return {m, read(job.origin, c), std::sqrt(square), A(known > A(job.eps)), scatter, variance, std::sqrt(variance)};
  }

  MABN_TEAM Move moved(int64_t c, const Channel& k) const {
    Move m{is_wary(k) ? weight * weight : weight};
    m.unit = std::sqrt(1 - m.weight + m.weight * k.variance);
    m.progress = m.weight * k.root * (1 + k.root) / (m.unit * (1 + m.unit));
    if (m.progress != m.progress) m.progress = 1;
    m.mean_left = (1 - m.progress) * k.mean, m.scale = 1 / m.unit, m.shift = m.mean_left;
    if (learns) {
      const A log_scale = -std::log(m.unit), left = std::log(k.root) + log_scale;
      const A findings[kFindings] = {left < 0 ? 0 : left, left > 0 ? 0 : left, log_scale, m.mean_left,
                                     k.mean - m.mean_left, k.mean_scatter / k.variance,
                                     k.deviation_scatter / k.variance, 1};
      MABN_UNROLL for (int f = 0; f < kFindings; ++f) m.findings[f] = findings[f], m.tamed[f] = std::asinh(findings[f]);
      MABN_UNROLL for (int j = 0; j < 2; ++j) {
        A own = 0, mixed = 0;
        MABN_UNROLL for (int f = 0; f < kFindings; ++f) own += m.tamed[f] * read(job.coefficients, 2 * f + j);
        MABN_UNROLL for (int r = 0; r < kRank; ++r)
          if (r < job.rank) mixed += hidden[r] * read(job.up, (2 * r + j) * width + c);
        m.pushes[j] = std::tanh(A(job.heed) * own + A(job.pace) * mixed);
      }
      m.scale *= std::exp(evidence * m.pushes[0]), m.shift += evidence * m.pushes[1];
    }
    m.shift -= m.scale * k.mean;
    return m;
  }

  MABN_TEAM bool is_wary(const Channel& k) const { return job.depth > 0 && k.variance < 1; }
  MABN_TEAM A caution() const { return A((1 - job.depth) * (1 - job.depth)) + 1 / count; }
  MABN_TEAM A freedom() const { return count > 2 ? count - 1 : 1; }
  MABN_TEAM A threshold() const { return std::exp(read(job.log_threshold, 0)); }
  MABN_TEAM A deviation(int64_t c) const { return job.centre ? std::sqrt(read(job.centre_var, c) + A(job.eps)) : 1; }
  static MABN_TEAM A asinh_slope(A x) { return 1 / std::sqrt(1 + x * x); }

  // A GPU's host can't check `ends`, so wrong ones must at least read nothing out of bounds.
  static MABN_TEAM int64_t within(int64_t n, int64_t low, int64_t high) { return n < low ? low : n > high ? high : n; }

  // Not the larger of the two, of which GCC would make a branch, and then vectorise nothing.
  static MABN_TEAM A root_of(A var) { return std::sqrt(var + kTiny * kTiny); }

  static MABN_TEAM A read(const void* values, int64_t i, A absent = 0) {
    return values ? static_cast<const A*>(values)[i] : absent;
  }

  MABN_TEAM A& at(void* values, int part, int64_t c) const {
    return static_cast<A*>(values)[(part * job.domains + domain) * width + c];
  }

  MABN_TEAM Moments stored(const void* values, int64_t c) const {
    void* const own = const_cast<void*>(values);
    return {at(own, 0, c), at(own, 1, c), at(own, 2, c), at(own, 3, c)};
  }

  MABN_TEAM void store(void* to, int64_t c, const Moments& m) const {
    at(to, 0, c) = m.mean, at(to, 1, c) = m.deviation, at(to, 2, c) = m.mean_scatter, at(to, 3, c) = m.deviation_scatter;
  }

  const Blend& job;
  const Team& team;
  const int64_t domain, width;
  const bool learns;
  const int64_t first, images;
  A lives, count, far, gap, spread, weight, evidence, hidden[kRank];
};

}  // namespace mabn
