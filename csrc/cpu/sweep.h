// The one loop over activations that every CPU kernel shares.
//
// Lines are cut into tiles that lie in one domain. Threads take whole tiles and keep partial sums
// for each, which are then added by domain in tile order, in fp64. The cuts depend on the problem
// alone, so results are the same for any number of threads.
#pragma once

#include <algorithm>
#include <vector>

#include "buffer.h"
#include "kernels.h"
#include "site.h"

#define BODY(site) (const auto site) MABN_ALWAYS

namespace mabn::cpu {

constexpr int64_t kTiles = 64;        // enough to balance the threads, with few partial sums
constexpr int64_t kLongestSum = 512;  // terms that one fp32 lane adds before its sum is set aside
constexpr int64_t kGrain = 1 << 15;   // elements below which a second thread doesn't pay

// Vectors in a site. They fill a cache line even in 16 bits: streaming to parts of two lines can be ten times slower.
template <class A>
constexpr int kWidth = std::min(4, 32 / kLanes<A>);

struct Tile {
  int64_t begin, end, domain;  // a range of lines
};

inline std::vector<Tile> cut_tiles(const Problem& problem, bool want_sums) {
  std::vector<Tile> tiles;
  if (problem.channels * problem.positions == 0) return tiles;
  const int64_t per_image = problem.lines_per_image(), lines = problem.images * per_image;
  const int64_t longest = kLongestSum * (problem.channels_last ? 1 : per_image);
  // A tile must outweigh its two rows of sums.
  const int64_t shortest = 1 + (want_sums ? 32 * problem.channels / problem.line_length() : 0);
  const int64_t length = std::min(std::max(lines / kTiles, shortest), longest);
  for (int64_t first = 0, next = 0; first < problem.images; first = next) {
    const auto domain_of = [&](int64_t image) { return problem.domain ? problem.domain[image] : 0; };
    while (next < problem.images && domain_of(next) == domain_of(first)) ++next;
    const int64_t start = first * per_image, run = (next - first) * per_image;
    int64_t pieces = (run + length - 1) / length;
    pieces += pieces > 1 && pieces % 2;  // equal pieces, and an even number, so that no thread waits
    for (int64_t i = 0; i < pieces; ++i)
      tiles.push_back({start + run * i / pieces, start + run * (i + 1) / pieces, domain_of(first)});
  }
  return tiles;
}

// `sums` is the tile's [2, channels], or null. `body` comes by value, so that the compiler knows that no store
// changes what it captured. With channels last, Depth lines join the sums together.
template <class T, class A, bool ChannelsLast, int Depth, class Body>
void sweep_tile(const Problem problem, const Tile tile, bool stream, A* sums, const Body body) {
  const int64_t length = problem.line_length(), channels = problem.channels;
  const int64_t gap = (tile.end - tile.begin) / Depth;  // far apart, so that each is read as a stream of its own
  int64_t channel = ChannelsLast ? 0 : tile.begin % channels;

  const auto span = [&](auto lanes, auto width, auto depth, int64_t line, int64_t begin, int64_t end) MABN_ALWAYS {
    using At = Site<T, A, lanes, width, ChannelsLast>;
    const auto terms_at = [&](int64_t line, int64_t column) MABN_ALWAYS {
      return body(
          At{line * length, line * problem.mask_bytes_per_line(), column, tile.domain * channels + channel, stream});
    };
    Terms<typename At::Values> total{};
    for (int64_t column = begin; column < end; column += lanes * width) {
      auto terms = terms_at(line, column);
      unrolled<depth - 1>([&](int i) MABN_ALWAYS { terms += terms_at(line + (1 + i) * gap, column); });
      if constexpr (!ChannelsLast) total += terms;
      else if (sums) terms.first.add_to(sums + column), terms.second.add_to(sums + channels + column);
    }
    if (!ChannelsLast && sums && begin < end)
      sums[channel] += total.first.total(), sums[channels + channel] += total.second.total();
  };
  const auto lines = [&](auto depth, int64_t line) MABN_ALWAYS {
    constexpr int N = kLanes<A>;
    const int64_t wide = length - length % (N * kWidth<A>), whole = length - length % N, piece = kLongestSum * N;
    for (int64_t begin = 0; begin < wide; begin += piece)
      span(kConstant<N>, kConstant<kWidth<A>>, depth, line, begin, std::min(begin + piece, wide));
    span(kConstant<N>, kConstant<1>, depth, line, wide, whole);
    int64_t done = whole;
    if constexpr (ChannelsLast && N > 8)  // mobile networks' channels come in eights
      span(kConstant<8>, kConstant<1>, depth, line, whole, done = length - length % 8);
    span(kConstant<1>, kConstant<1>, depth, line, done, length);
    if (!ChannelsLast && ++channel == channels) channel = 0;
  };

  for (int64_t line = tile.begin; line < tile.begin + gap; ++line) lines(kConstant<Depth>, line);
  if constexpr (Depth > 1)
    for (int64_t line = tile.begin + Depth * gap; line < tile.end; ++line) lines(kConstant<1>, line);
  finish_streaming();
}

// Outputs must start on a cache line, as torch's fresh tensors do, or `aligned` be false.
template <class T>
bool should_stream(const Problem& problem, bool aligned) {
  return aligned && problem.images * problem.channels * problem.positions * int64_t{sizeof(T)} >= stream_bytes() &&
         problem.line_length() * sizeof(T) % kCacheLine == 0;
}

// Runs `body` on every Site. Returns the sums of its Terms as [domains, 2, channels], if wanted.
template <class T, class A, int Depth = 1, class Body>
std::vector<double> sweep(const Problem& problem, bool want_sums, bool aligned, const Body& body) {
  const std::vector<Tile> tiles = cut_tiles(problem, want_sums);
  const int64_t count = tiles.size(), width = 2 * problem.channels;
  const int64_t elements = problem.images * problem.channels * problem.positions;
  const bool stream = should_stream<T>(problem, aligned);
  const Buffer<A> buffer(want_sums ? count * width : 0);
  A* const partial = buffer.data();

  parallel_for(count, count * kGrain / (elements + 1) + 1, [&](int64_t begin, int64_t end) {
    for (int64_t t = begin; t < end; ++t) {
      A* sums = want_sums ? &partial[t * width] : nullptr;
      if (sums) std::fill_n(sums, width, A(0));
      if (problem.channels_last) sweep_tile<T, A, true, Depth>(problem, tiles[t], stream, sums, body);
      else sweep_tile<T, A, false, 1>(problem, tiles[t], stream, sums, body);
    }
  });
  if (!want_sums) return {};

  std::vector<double> totals(problem.domains * width);
  parallel_for(width, kGrain / (count + 1) + 1, [&](int64_t begin, int64_t end) {
    for (int64_t t = 0; t < count; ++t)
      for (int64_t i = begin; i < end; ++i) totals[tiles[t].domain * width + i] += partial[t * width + i];
  });
  return totals;
}

}  // namespace mabn::cpu
