// The only file that calls the CUDA runtime.
#include "kernels.h"

#include <climits>
#include <stdexcept>
#include <string>

#include "launch.cuh"

namespace mabn::cuda {
namespace {

struct Launcher {
  static constexpr int64_t enough_blocks = kEnoughBlocks;
  Queue& queue;

  void* scratch(int64_t bytes) const { return queue.scratch(bytes); }

  template <class Kernel, class... Arguments>
  void launch(Kernel kernel, int64_t blocks, const Arguments&... arguments) const {
    if (blocks > INT_MAX) throw std::length_error("too many images or domains for one CUDA grid");
    kernel<<<blocks, kThreads, 0, static_cast<cudaStream_t>(queue.stream)>>>(arguments...);
    if (const cudaError_t error = cudaGetLastError())
      throw std::runtime_error(std::string("CUDA error: ") + cudaGetErrorString(error));
  }
};

}  // namespace

void run(const Forward& job, Queue& queue) { launch(job, Launcher{queue}); }
void run(const Backward& job, Queue& queue) { launch(job, Launcher{queue}); }
void run(const DoubleBackward& job, Queue& queue) { launch(job, Launcher{queue}); }
void run(const Statistics& job, Queue& queue) { launch(job, Launcher{queue}); }
void run(const Blend& job, Queue& queue) { launch(job, Launcher{queue}); }

const char* obstacle() {
  cudaFuncAttributes attributes;
  const cudaError_t error = cudaFuncGetAttributes(&attributes, gather<BackwardOperation<float>>);
  cudaGetLastError();  // or the next launch, on another card, would report it
  return error ? cudaGetErrorString(error) : nullptr;
}

}  // namespace mabn::cuda
