// The blend of common/blend.h, with a block for each domain. Neighbouring threads take neighbouring channels.
#pragma once

#include "../common/blend.h"
#include "geometry.h"

namespace mabn::cuda {

struct Block {
  static constexpr int kRun = 1;

  template <class Work>
  __device__ __forceinline__ void each(int64_t count, const Work& work) const {
#pragma unroll 1
    for (int64_t i = threadIdx.x; i < count; i += kThreads) work(i);
  }

  // Within each warp, and then over the warps in their order. Every thread gets the totals.
  template <class A, int N>
  __device__ __forceinline__ void sum(A (&values)[N]) const {
    constexpr int kWarp = 32;
    __shared__ A by_warp[kThreads / kWarp][N];
#pragma unroll
    for (int i = 0; i < N; ++i) {
#pragma unroll
      for (int lanes = kWarp / 2; lanes > 0; lanes /= 2) values[i] += __shfl_down_sync(0xffffffff, values[i], lanes);
      if (threadIdx.x % kWarp == 0) by_warp[threadIdx.x / kWarp][i] = values[i];
    }
    __syncthreads();
#pragma unroll
    for (int i = 0; i < N; ++i) {
      values[i] = 0;
#pragma unroll 1
      for (int warp = 0; warp < kThreads / kWarp; ++warp) values[i] += by_warp[warp][i];
    }
    __syncthreads();  // before a later sum writes again
  }

  __device__ __forceinline__ bool leads() const { return threadIdx.x == 0; }
};

template <class A, bool IsBackward>
__global__ void __launch_bounds__(kThreads, 1) blend(const Blend job) {
  const Block team;
  Blender<A, Block> blender(job, blockIdx.x, team);
  if constexpr (IsBackward) blender.backward();
  else blender.forward();
}

}  // namespace mabn::cuda
