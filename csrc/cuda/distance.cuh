// The average of each domain's channel_distance. A block takes one domain, and reads no activation.
#pragma once

#include "sweep.cuh"

namespace mabn::cuda {

template <class A>
__global__ void __launch_bounds__(kThreads) distance(const Distance job) {
  Pair<A> sum[1] = {};
#pragma unroll 1
  for (int64_t channel = threadIdx.x; channel < job.problem.channels; channel += kThreads)
    sum[0].first += channel_distance<A>(job, blockIdx.x, channel);
  merge_threads(sum, threadIdx.x, kThreads, 1);
  if (threadIdx.x == 0) static_cast<A*>(job.distance)[blockIdx.x] = sum[0].first / job.problem.channels;
}

}  // namespace mabn::cuda
