// How a problem is cut into blocks. It depends on the problem alone, never on the card or on the
// domain indices, so sums repeat bit for bit and indices may change between graph replays.
//
// A slab is a set of lines that share a domain. A block takes one chunk of a slab, for one group of
// channels. Its threads stand `width` along a line and `height` across lines, and each walks without
// changing channel: along its line, or with channels last, down its column. A walk is `rounds` of a
// few steps, and a step is one pack.
#pragma once

#include <algorithm>

#include "../common/problem.h"

namespace mabn::cuda {

constexpr int kThreadsLog2 = 8, kThreads = 1 << kThreadsLog2;
// Eight lanes read neighbouring packs: at least a mask byte, and with 16-byte packs a cache line.
constexpr int kOctetLog2 = 3, kOctet = 1 << kOctetLog2;
// Several waves on 132 multiprocessors, so that the last costs little.
constexpr int64_t kEnoughBlocks = 2048;

enum class Slab {
  Image,   // one for each image
  Batch,   // channels last with no indices: all lines
  Domain,  // [N, C] with indices: one for each domain, which passes over the others' lines
};

struct Geometry {
  Slab slab;
  int64_t slabs, lines;  // lines in each slab
  int width_log2, rounds;
  unsigned chunks, groups;

  MABN_INLINE int width() const { return 1 << width_log2; }
  MABN_INLINE int height() const { return kThreads >> width_log2; }
  // Each chunk leaves a row of partial sums. If each domain has just one, that is its total.
  MABN_INLINE int64_t rows() const { return slabs * chunks; }
  MABN_INLINE bool is_final() const { return slab != Slab::Image && chunks == 1; }
  int64_t blocks() const { return rows() * groups; }
};

inline int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

// The log of the least power of two that reaches `count`, or of kThreads if that is less.
inline int threads_log2(int64_t count) {
  int log = 0;
  while (1 << log < std::min<int64_t>(count, kThreads)) ++log;
  return log;
}

// For a problem that is not empty, read in packs of `pack` elements and rounds of `round` steps.
// Walks lengthen once there would be more than `enough` blocks.
inline Geometry cut(const Problem& problem, int pack, int round, int64_t enough) {
  const bool last = problem.channels_last;
  Geometry g{Slab::Image, problem.images, problem.lines_per_image()};
  if (last && !problem.domain) g = {Slab::Batch, 1, problem.images * problem.positions};
  else if (last && problem.positions == 1) g = {Slab::Domain, problem.domains, problem.images};

  // Long walks repay a thread's set-up and leave fewer partial sums. Short ones fill the card.
  const int64_t packs = problem.line_length() / pack, shortest = pack == 1 ? 8 : 4;
  int64_t steps = std::clamp<int64_t>(g.slabs * g.lines * packs / (kThreads * enough), shortest, last ? 64 : 16);

  if (last) {
    // Large problems read 512 bytes of a line together. Small ones gain more from more groups.
    const int tallest = steps == shortest && pack > 1 ? 5 : 3;
    const int height_log2 = std::min(threads_log2(ceil_div(g.lines, steps)), tallest);
    g.width_log2 = std::min(kThreadsLog2 - height_log2, threads_log2(packs));
    while (g.width() > (pack > 1 ? kOctet : 32) && packs % g.width()) --g.width_log2;  // idle lanes
    g.groups = ceil_div(packs, g.width());
    if (g.slab != Slab::Image && g.lines <= 16 * g.height()) steps = 16;  // saves the second launch
  } else {
    const int to_fill_block = threads_log2(ceil_div(kThreads, g.lines));
    g.width_log2 = std::max({threads_log2(ceil_div(packs, steps)), to_fill_block, kOctetLog2});
    g.groups = ceil_div(g.lines, g.height());
  }
  const int64_t rounds = last ? ceil_div(g.lines, g.height() * round) : ceil_div(packs, g.width() * round);
  g.chunks = ceil_div(rounds, ceil_div(steps, round));
  g.rounds = ceil_div(rounds, g.chunks);
  return g;
}

// For adding up `rows` of partial sums: at least four channels wide, which is a 32-byte sector.
inline int gather_width_log2(int64_t rows) {
  return std::max(kThreadsLog2 - threads_log2(ceil_div(rows, 4)), 2);
}

}  // namespace mabn::cuda
