// What a sweep reads for each domain and channel, and what it leaves.
#pragma once

#include <cmath>
#include <vector>

#include "../common/problem.h"
#include "buffer.h"

namespace mabn::cpu {

// The tables as dense [domains, channels] arrays, with s folded in.
template <class A>
struct Coefficients {
  Buffer<A> storage;
  A *mean, *s, *scale, *slope, *shift, *bias;

  Coefficients(const Problem& problem, const Normaliser& norm, const Table& offset, const Table& p, const Table& q)
      : storage(6 * problem.domains * problem.channels) {
    const int64_t channels = problem.channels, size = problem.domains * channels;
    mean = storage.data(), s = mean + size, scale = s + size;
    slope = scale + size, shift = slope + size, bias = shift + size;
    const auto spread = [&](const Table table, A* to) {
      for (int64_t d = 0; d < problem.domains; ++d)
        for (int64_t c = 0; c < channels; ++c) to[d * channels + c] = table.at<A>(d, c);
    };
    spread(norm.mean, mean), spread(norm.var, s), spread(norm.weight, scale), spread(p, slope), spread(q, shift);
    if (offset.data) spread(offset, bias);
    const A eps = norm.eps;
    for (int64_t i = 0; i < size; ++i) {
      s[i] = 1 / std::sqrt(s[i] + eps);
      scale[i] *= s[i];
      if (p.data) slope[i] *= s[i];
    }
  }

  // Multiplies p and q by -weight * s * share.
  void weigh(const Problem& problem, const Table share) const {
    for (int64_t d = 0, i = 0; d < problem.domains; ++d)
      for (int64_t c = 0; c < problem.channels; ++c, ++i) {
        const A factor = -scale[i] * share.at<A>(d, c);
        slope[i] *= factor, shift[i] *= factor;
      }
  }
};

// Calls visit(entry, first sum, second sum) for each entry of [domains, channels].
template <class Visit>
void for_each_total(const Problem& problem, const std::vector<double>& totals, const Visit& visit) {
  const int64_t channels = problem.channels;
  for (int64_t d = 0; d < problem.domains && !totals.empty(); ++d)
    for (int64_t c = 0; c < channels; ++c)
      visit(d * channels + c, totals[2 * d * channels + c], totals[(2 * d + 1) * channels + c]);
}

}  // namespace mabn::cpu
