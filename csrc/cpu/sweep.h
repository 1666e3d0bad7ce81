// The one loop over activations that every CPU kernel shares.
//
// Lines are cut into tiles that lie in one domain. Threads take whole tiles and keep partial sums
// for each, which are then added by domain in tile order, in fp64. The cuts depend on the problem
// alone, so results are the same for any number of threads.
#pragma once

#include <algorithm>
#include <memory>
#include <vector>

#include "kernels.h"
#include "simd.h"

namespace mabn::cpu {

constexpr int64_t kTiles = 64;             // enough to balance the threads, with few partial sums
constexpr int64_t kLongestSum = 512;       // terms that one fp32 lane adds before its sum is set aside
constexpr int64_t kGrain = 1 << 15;        // elements below which a second thread doesn't pay
constexpr int64_t kStreamBytes = 8 << 20;  // outputs this large would leave the cache before their next use
constexpr int64_t kAheadBytes = 4096;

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

// N neighbouring elements of a line, computed in type A: what a kernel's body sees.
template <class T, class A, int N, bool ChannelsLast>
struct Site {
  using V = Vector<A, N>;
  int64_t line_start, mask_start, column, entry;
  bool stream;

  MABN_INLINE V read(const void* from) const {
    if (!from) return V{};
    const T* at = static_cast<const T*>(from) + line_start + column;
    // Widening takes so many instructions a byte that the CPU can't look far enough ahead by itself.
    if constexpr (sizeof(A) > sizeof(T)) __builtin_prefetch(at + kAheadBytes / sizeof(T));
    return widen<A, N>(load<N>(at));
  }

  MABN_INLINE void write(void* to, V value) const {
    store_raw(static_cast<T*>(to) + line_start + column, narrow<N, T>(value), stream);
  }

  // For values that were read as T, and so need no rounding.
  MABN_INLINE void write_exact(void* to, V value) const {
    if constexpr (!std::is_same_v<T, BFloat16>) write(to, value);
    else store_raw(static_cast<T*>(to) + line_start + column, low_halves<N>((Vector<uint32_t, N>)value >> 16), stream);
  }

  // From a dense [domains, channels] array.
  MABN_INLINE V coefficient(const A* table) const {
    if constexpr (ChannelsLast) return load_raw<V>(table + entry + column);
    else return table[entry] - V{};
  }

  MABN_INLINE V masked(const uint8_t* mask, V value) const {
    if (!mask) return value;
    const uint8_t* byte = mask + mask_start + (column >> 3);
    if constexpr (N == 16) return keep_where<N>(byte[0] | byte[1] << 8, value);
    else if constexpr (N == 8) return keep_where<N>(*byte, value);
    else return keep_where<N>(*byte >> (column & 7), value);
  }

  template <class Flags>
  MABN_INLINE void write_mask(uint8_t* mask, Flags keep) const {
    uint8_t* byte = mask + mask_start + (column >> 3);
    const uint32_t bits = to_bits<N>(keep);
    if constexpr (N == 16) byte[1] = bits >> 8;
    *byte = N >= 8 || (column & 7) == 0 ? bits : *byte | bits << (column & 7);
  }
};

// What a body adds to its channel's two sums.
template <class V>
struct Terms {
  V first, second;

  MABN_INLINE void operator+=(Terms other) { first += other.first, second += other.second; }
};

// `sums` is the tile's [2, channels], or null. `body` comes by value, so that the compiler knows
// that no store changes what it captured. The terms of Depth sites of a channel join its sums together.
template <class T, class A, bool ChannelsLast, int Depth, class Body>
void sweep_tile(const Problem problem, const Tile tile, bool stream, A* sums, const Body body) {
  const int64_t length = problem.line_length(), channels = problem.channels;
  int64_t channel = ChannelsLast ? 0 : tile.begin % channels;

  const auto span = [&](auto lanes, auto depth, int64_t line, int64_t begin, int64_t end) MABN_ALWAYS {
    constexpr int N = lanes;
    using V = Vector<A, N>;
    const auto terms_at = [&](int64_t line, int64_t column) MABN_ALWAYS {
      return body(Site<T, A, N, ChannelsLast>{line * length, line * problem.mask_bytes_per_line(), column,
                                              tile.domain * channels + channel, stream});
    };
    Terms<V> total{};
    for (int64_t column = begin; column < end; column += ChannelsLast ? N : depth * N) {
      Terms<V> terms = terms_at(line, column);
      for (int i = 1; i < depth; ++i) terms += ChannelsLast ? terms_at(line + i, column) : terms_at(line, column + i * N);
      if constexpr (!ChannelsLast) {
        total += terms;
      } else if (sums) {
        store_raw(sums + column, load_raw<V>(sums + column) + terms.first, false);
        store_raw(sums + channels + column, load_raw<V>(sums + channels + column) + terms.second, false);
      }
    }
    if (!ChannelsLast && sums && begin < end) {
      sums[channel] += add_lanes<N>(total.first);
      sums[channels + channel] += add_lanes<N>(total.second);
    }
  };
  // One line, or with channels last, `depth` of them.
  const auto lines = [&](auto depth, int64_t line) MABN_ALWAYS {
    const int64_t whole = length - length % kLanes<A>, piece = kLongestSum * kLanes<A>;
    const int64_t deep = ChannelsLast ? whole : length - length % (depth * kLanes<A>);
    for (int64_t begin = 0; begin < deep; begin += piece)
      span(kConstant<kLanes<A>>, depth, line, begin, std::min(begin + piece, deep));
    if constexpr (!ChannelsLast && depth > 1) span(kConstant<kLanes<A>>, kConstant<1>, line, deep, whole);
    span(kConstant<1>, kConstant<(ChannelsLast ? depth() : 1)>, line, whole, length);
    if (!ChannelsLast && ++channel == channels) channel = 0;
  };

  constexpr int kStep = ChannelsLast ? Depth : 1;
  int64_t line = tile.begin;
  for (; line + kStep <= tile.end; line += kStep) lines(kConstant<Depth>, line);
  if constexpr (kStep > 1)
    for (; line < tile.end; ++line) lines(kConstant<1>, line);
  finish_streaming();
}

// Runs `body` on every Site. Returns the sums of its Terms as [domains, 2, channels], if wanted.
// Outputs must start on a cache line, as torch's fresh tensors do, or `aligned` be false.
template <class T, class A, int Depth = 1, class Body>
std::vector<double> sweep(const Problem& problem, bool want_sums, bool aligned, const Body& body) {
  const std::vector<Tile> tiles = cut_tiles(problem, want_sums);
  const int64_t count = tiles.size(), width = 2 * problem.channels;
  const int64_t elements = problem.images * problem.channels * problem.positions;
  const bool stream = aligned && elements * int64_t{sizeof(T)} >= kStreamBytes &&
                      problem.line_length() * sizeof(T) % kCacheLine == 0;
  const std::unique_ptr<A[]> partial(want_sums ? new A[count * width] : nullptr);

  parallel_for(count, count * kGrain / (elements + 1) + 1, [&](int64_t begin, int64_t end) {
    for (int64_t t = begin; t < end; ++t) {
      A* sums = want_sums ? &partial[t * width] : nullptr;
      if (sums) std::fill_n(sums, width, A(0));
      if (problem.channels_last) sweep_tile<T, A, true, Depth>(problem, tiles[t], stream, sums, body);
      else sweep_tile<T, A, false, Depth>(problem, tiles[t], stream, sums, body);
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

template <class... Pointers>
bool on_cache_lines(Pointers... pointers) {
  return ((reinterpret_cast<uintptr_t>(pointers) % kCacheLine == 0) && ...);
}

}  // namespace mabn::cpu
