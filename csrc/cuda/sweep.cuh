// The two kernels behind every operator on activations. `sweep` passes once over the activations (geometry.h has
// the mapping) and leaves partial sums; `gather` adds those by domain, in a fixed order.
//
// With V > 1, the line length must be a multiple of V, and every activation aligned to a pack.
#pragma once

#undef NDEBUG  // a bad domain index is an error in every build
#include <cassert>

#include "geometry.h"
#include "operations.cuh"
#include "pack.cuh"

namespace mabn::cuda {

template <class Operation>
constexpr bool kHasSums = !std::is_same_v<typename Operation::Sum, Nothing>;

// The whole grid shares this check. Until it fails, a bad index reads row 0 or matches no domain.
__device__ __forceinline__ void check_indices(const Problem& problem) {
  if (!problem.domain) return;
  const int64_t threads = int64_t{gridDim.x} * kThreads;
#pragma unroll 1
  for (int64_t image = int64_t{blockIdx.x} * kThreads + threadIdx.x; image < problem.images; image += threads)
    assert(problem.domain[image] >= 0 && problem.domain[image] < problem.domains && "domain index is out of range");
}

__device__ __forceinline__ int64_t domain_of(const Problem& problem, const Geometry& g, unsigned slab) {
  if (g.slab != Slab::Image) return slab;
  const int64_t domain = problem.domain ? problem.domain[slab] : 0;
  return domain >= 0 && domain < problem.domains ? domain : 0;
}

// Merges the sums of `count` threads, `stride` apart, into that of rank 0. `count` is a power of two,
// and the whole block calls this once.
template <class Sum, int N>
__device__ __forceinline__ void merge_threads(Sum (&sums)[N], int rank, int count, int stride) {
  __shared__ Sum shared[N][kThreads];
#pragma unroll 1
  for (int half = count / 2; half > 0; half /= 2) {
    if (rank >= half && rank < 2 * half) {  // each slot is written once, so one barrier a round will do
#pragma unroll
      for (int i = 0; i < N; ++i) shared[i][threadIdx.x] = sums[i];
    }
    __syncthreads();
    if (rank < half) {
#pragma unroll
      for (int i = 0; i < N; ++i) sums[i].merge(shared[i][threadIdx.x + half * stride]);
    }
  }
}

// A round's loads are all requested before any is used: memory is only busy with about 32 KB in
// flight for each multiprocessor. Beside eight channels' coefficients and sums, four steps would spill.
// A gated operation has short rounds and few registers, and so more threads in flight.
template <class Operation, int V, bool ChannelsLast>
constexpr int kRoundSteps = Operation::kIsGated      ? (V == 1 ? 2 : 1) * (kHasSums<Operation> ? 1 : 2)
                            : Operation::kInputs > 2 ? (V == 1 ? 4 : 2)
                            : Operation::kReadsMask && ChannelsLast && V == 8 ? 3
                                                                              : (V == 1 ? 8 : 4);

// Where one thread is. It advances in units: packs of its line, or with channels last, lines. Along
// a line, an octet's steps are neighbours, so their addresses differ by constants, which cost nothing.
template <int V, int Steps, bool ChannelsLast>
struct Walk {
  unsigned row, slab;
  int rank;       // among the block's threads that share its channels
  int bit;        // of its packs' first element, in a mask byte
  int hop, leap;  // units between steps, and between rounds
  int left;       // units from here to the end of the line or slab
  int64_t line, channel, offset, mask_offset;
  int64_t unit, mask_unit_bits;

  __device__ __forceinline__ Walk(const Problem& problem, const Geometry& g) {
    row = blockIdx.x / g.groups, slab = g.chunks == 1 ? row : row / g.chunks;
    const unsigned group = blockIdx.x - row * g.groups, chunk = row - slab * g.chunks;
    const int along = threadIdx.x & (g.width() - 1), across = threadIdx.x >> g.width_log2;
    const int64_t length = ChannelsLast ? problem.channels : problem.positions, mask_bytes = (length + 7) >> 3;
    hop = ChannelsLast ? g.height() : kOctet, leap = (ChannelsLast ? g.height() : g.width()) * Steps;
    unit = ChannelsLast ? length : V, mask_unit_bits = ChannelsLast ? 8 * mask_bytes : V;

    const int64_t start = int64_t{chunk} * (g.rounds * leap);
    int64_t column, to_end;
    if constexpr (ChannelsLast) {
      channel = column = (int64_t{group} * g.width() + along) * V;
      line = start + across, rank = across;
      to_end = column < length ? g.lines - line : 0;
    } else {
      const int64_t pack = start + along / kOctet * kOctet * Steps + along % kOctet;
      channel = line = int64_t{group} * g.height() + across;
      column = pack * V, rank = along;
      to_end = line < g.lines ? length / V - pack : 0;
    }
    left = to_end < g.rounds * leap ? to_end : g.rounds * leap;
    if (g.slab == Slab::Image) line += slab * g.lines;
    offset = line * length + column, mask_offset = line * mask_bytes + (column >> 3), bit = column & 7;
  }

  __device__ __forceinline__ int64_t at(int step) const { return offset + step * hop * unit; }
  __device__ __forceinline__ int64_t mask_at(int step) const {
    return mask_offset + step * (hop * mask_unit_bits >> 3);
  }

  __device__ __forceinline__ void advance() {
    left -= leap, line += leap, offset += leap * unit, mask_offset += leap * mask_unit_bits >> 3;
  }
};

// The inputs of one round. A step that is not live reads zeros and writes nothing.
template <class Operation, class T, int V, bool ChannelsLast>
struct Round {
  using A = Wide<T>;
  static constexpr int kSteps = kRoundSteps<Operation, V, ChannelsLast>, kChannels = ChannelsLast ? V : 1;
  using Place = Walk<V, kSteps, ChannelsLast>;
  Pack<T, V> packs[kSteps][Operation::kInputs];
  unsigned masks[kSteps];
  bool live[kSteps];

  __device__ __forceinline__ void fetch(const Operation& operation, const Problem& problem, const Geometry& g,
                                        const Place& walk) {
#pragma unroll
    for (int i = 0; i < kSteps; ++i) live[i] = i * walk.hop < walk.left;
    if (ChannelsLast && g.slab == Slab::Domain) {
#pragma unroll
      for (int i = 0; i < kSteps; ++i) live[i] = (live[i] ? problem.domain[walk.line + i * walk.hop] : -1) == walk.slab;
    }
#pragma unroll
    for (int j = 0; j < Operation::kInputs; ++j) {
#pragma unroll
      for (int i = 0; i < kSteps; ++i) packs[i][j] = {};
      if (!operation.in[j]) continue;
#pragma unroll
      for (int i = 0; i < kSteps; ++i)
        if (live[i]) packs[i][j] = Pack<T, V>::load(operation.in[j], walk.at(i));
    }
#pragma unroll
    for (int i = 0; i < kSteps; ++i) {
      masks[i] = 0xff;
      if constexpr (Operation::kReadsMask)
        if (live[i] && operation.mask) masks[i] = __ldg(operation.mask + walk.mask_at(i));
    }
  }

  __device__ __forceinline__ void compute(const Operation& operation, const Place& walk,
                                          const Coefficients<A>* coefficients,
                                          typename Operation::Tally* tallies) const {
    std::conditional_t<(kSteps > 4), unsigned long long, unsigned> kept = 0;  // a byte for each step
#pragma unroll
    for (int i = 0; i < kSteps; ++i) {
      A out[3][V];
#pragma unroll
      for (int e = 0; e < V; ++e) {
        A in[Operation::kInputs], results[3] = {};
#pragma unroll
        for (int j = 0; j < Operation::kInputs; ++j) in[j] = packs[i][j][e];
        bool m = Operation::kReadsMask ? masks[i] >> walk.bit >> e & 1 : live[i];
        operation.apply(coefficients[e % kChannels], in, m, results, tallies[e % kChannels]);
        out[0][e] = results[0], out[1][e] = results[1], out[2][e] = results[2];
        kept |= decltype(kept){m} << (8 * i + e);
      }
#pragma unroll
      for (int j = 0; j < Operation::kOutputs; ++j)
        if (live[i] && operation.out[j]) Pack<T, V>::store(operation.out[j], walk.at(i), out[j]);
    }
    if constexpr (Operation::kWritesMask) {
      if (!operation.mask) return;
#pragma unroll
      for (int lanes = 1; lanes * V < 8; lanes *= 2)  // the first lane of each byte collects the others' bits
        kept |= __shfl_down_sync(0xffffffff, kept, lanes) << lanes * V;
#pragma unroll
      for (int i = 0; i < kSteps; ++i)
        if (live[i] && walk.bit == 0) operation.mask[walk.mask_at(i)] = kept >> 8 * i;
    }
  }
};

template <class Operation, class T, int V, bool ChannelsLast>
__global__ void __launch_bounds__(kThreads, 2)
    sweep(const Operation operation, const Problem problem, const Geometry g, typename Operation::Sum* partial) {
  using Inputs = Round<Operation, T, V, ChannelsLast>;
  constexpr int kChannels = Inputs::kChannels;
  typename Inputs::Place walk(problem, g);
  Inputs round;
  round.fetch(operation, problem, g, walk);  // in flight while the tables are read

  const bool has_channel = walk.channel < problem.channels;
  Coefficients<Wide<T>> coefficients[kChannels];
  operation.tables.read(domain_of(problem, g, walk.slab), has_channel ? walk.channel : 0, coefficients);
  typename Operation::Tally tallies[kChannels] = {};

#pragma unroll 1
  for (int done = 1;; ++done) {  // every thread takes every round, for the shuffles' sake
    round.compute(operation, walk, coefficients, tallies);
    if (done == g.rounds) break;
    walk.advance();
    round.fetch(operation, problem, g, walk);
  }

  if constexpr (kHasSums<Operation>) {
    if (operation.wants_sums()) {
      typename Operation::Sum sums[kChannels];
#pragma unroll
      for (int c = 0; c < kChannels; ++c) sums[c] = tallies[c].sum();
      merge_threads(sums, walk.rank, ChannelsLast ? g.height() : g.width(), ChannelsLast ? g.width() : 1);
      const int64_t entry = walk.row * problem.channels + walk.channel;
      if (walk.rank == 0 && has_channel) {
#pragma unroll
        for (int c = 0; c < kChannels; ++c) {
          if (ChannelsLast && g.is_final()) operation.finish(walk.row, walk.channel + c, entry + c, sums[c]);
          else partial[entry + c] = sums[c];
        }
      }
    }
  }
  check_indices(problem);
}

// A block takes one domain and 2^width_log2 channels of `partial`, which is [g.rows(), channels].
template <class Operation>
__global__ void __launch_bounds__(kThreads) gather(const Operation operation, const Problem problem, const Geometry g,
                                                   const typename Operation::Sum* partial, int width_log2) {
  using Sum = typename Operation::Sum;
  constexpr int kInFlight = 4;
  const int width = 1 << width_log2, height = kThreads >> width_log2, rank = threadIdx.x >> width_log2;
  const unsigned domains = problem.domains, domain = blockIdx.x % domains;
  const int64_t channel = int64_t{blockIdx.x / domains} * width + (threadIdx.x & (width - 1));
  const bool own_rows = g.slab == Slab::Domain;
  const unsigned begin = own_rows ? domain * g.chunks : 0, end = own_rows ? begin + g.chunks : g.rows();

  Sum total[1] = {};
#pragma unroll 1
  for (unsigned first = begin + rank; first < end && channel < problem.channels; first += kInFlight * height) {
    bool ours[kInFlight];
    Sum sums[kInFlight] = {};
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const unsigned row = first + i * height;
      ours[i] = (domain_of(problem, g, (row < end ? row : first) / g.chunks) == domain) & (row < end);
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i)
      if (ours[i]) sums[i] = partial[(first + i * height) * problem.channels + channel];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) total[0].merge(sums[i]);
  }
  merge_threads(total, rank, height, width);
  if (rank == 0 && channel < problem.channels)
    operation.finish(domain, channel, domain * problem.channels + channel, total[0]);
}

}  // namespace mabn::cuda
