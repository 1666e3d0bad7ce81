// Just enough of CUDA to run the shipped kernels on the host, one block at a time.
//
// Each thread is a fibre that runs alone until its next barrier or shuffle, in ascending order in
// even blocks and descending in odd ones, so a missing barrier reads stale shared memory. Shuffles
// hold the whole block, which is stricter than a GPU. Races between blocks can't be seen.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <ucontext.h>

#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <functional>

#undef __shared__
#undef __forceinline__
#undef __launch_bounds__
#define __shared__ static
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __syncthreads() host::pause(__LINE__)
#define __shfl_down_sync(lanes, value, distance) host::shuffle_down(value, distance, __LINE__)

inline struct { unsigned x; } threadIdx, blockIdx, gridDim;

namespace host {

constexpr int kMaxThreads = 1024, kStackBytes = 32 << 10, kFinished = -1;

inline ucontext_t scheduler, fibres[kMaxThreads];
inline int paused_at[kMaxThreads];
inline const std::function<void()>* kernel;
inline const char* failed_assertion;

inline void pause(int line) {
  paused_at[threadIdx.x] = line;
  swapcontext(&fibres[threadIdx.x], &scheduler);
}

template <class T>
T shuffle_down(T value, int distance, int line) {
  static T posted[kMaxThreads];
  posted[threadIdx.x] = value;
  pause(line);
  if (threadIdx.x % 32 + distance < 32) value = posted[threadIdx.x + distance];
  pause(line);
  return value;
}

inline void run_block(int threads) {
  alignas(64) static char stacks[kMaxThreads][kStackBytes];
  for (int t = 0; t < threads; ++t) {
    if (!fibres[t].uc_stack.ss_sp) getcontext(&fibres[t]);
    fibres[t].uc_stack = {stacks[t], 0, kStackBytes};
    makecontext(&fibres[t], [] { (*kernel)(), pause(kFinished); }, 0);
  }
  do {
    for (int turn = 0; turn < threads; ++turn) {
      threadIdx.x = blockIdx.x % 2 ? threads - 1 - turn : turn;
      swapcontext(&scheduler, &fibres[threadIdx.x]);
    }
    for (int t = 1; t < threads; ++t)
      if (paused_at[t] != paused_at[0]) std::fputs("divergent barrier\n", stderr), std::exit(1);
  } while (paused_at[0] != kFinished);
}

inline void run_grid(unsigned blocks, int threads, const std::function<void()>& body) {
  if (blocks == 0) std::fputs("empty grid\n", stderr), std::exit(1);
  kernel = &body, gridDim.x = blocks;
  for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x) run_block(threads);
}

}  // namespace host

// Ends one thread and lets the others run on, so that a stray access of theirs still shows.
extern "C" void __assert_fail(const char* assertion, const char*, unsigned, const char*) noexcept {
  host::failed_assertion = assertion;
  for (;;) host::pause(host::kFinished);
}

// Typed accesses, whose alignment UBSan checks.
template <class T> T __ldg(const T* from) { return *from; }
template <class T> void __stwb(T* to, T value) { *to = value; }

inline float rsqrtf(float value) { return 1 / std::sqrt(value); }
inline double rsqrt(double value) { return 1 / std::sqrt(value); }
