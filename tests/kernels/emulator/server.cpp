// Runs the CUDA operators on the host for cuda_emulator.py, which describes the messages.
#include "host_cuda.h"

#include <memory>
#include <vector>

#include "cuda/launch.cuh"

using namespace mabn;

template <class T = int64_t>
T number() {
  T value;
  if (std::fread(&value, sizeof value, 1, stdin) != 1) std::exit(0);
  return value;
}

// On the heap and of the exact size, so that ASan sees one byte too many. Starts as NaNs.
struct Buffer {
  std::unique_ptr<char[]> memory;
  char* data = nullptr;
  int64_t bytes = 0, stride = 0;

  void allocate(int64_t size, int64_t misalignment) {
    memory.reset(new char[misalignment + size]);
    data = memory.get() + misalignment, bytes = size;
    std::memset(data, 0xff, bytes);
  }

  template <class T>
  operator T*() const { return reinterpret_cast<T*>(data); }
  operator Table() const { return {data, stride}; }
};

struct Launcher {
  int64_t enough_blocks;
  mutable Buffer partial;
  mutable int launches = 0;

  void* scratch(int64_t bytes) const { return partial.allocate(bytes, 0), partial.data; }

  template <class Kernel, class... Arguments>
  void launch(Kernel kernel, int64_t blocks, const Arguments&... arguments) const {
    ++launches;
    host::run_grid(blocks, cuda::kThreads, [&] { kernel(arguments...); });
  }
};

// `t` holds the operator's tensors, in its schema's order. `eps` stands for the momentum of the statistics too.
void run(int64_t operation, Problem problem, double eps, Activation f, const std::vector<Buffer>& t, const Launcher& launcher) {
  const auto with = [&](const int64_t* domain) { return problem.domain = domain, problem; };
#ifndef ONLY_FP32_BACKWARD
  if (operation == 0) cuda::launch(Forward{with(t[6]), {t[2], t[3], t[4], eps}, t[5], t[0], t[1], f, t[7], t[8]}, launcher);
  if (operation == 2)
    cuda::launch(DoubleBackward{with(t[12]), {t[8], t[9], t[10], eps}, t[6], t[7], t[0], t[1], t[4], t[5],
                                {f, t[3], t[11], t[2]}, t[13], t[14], t[15], t[16], t[17]},
                 launcher);
  if (operation == 3) cuda::launch(Statistics{with(t[1]), t[0], t[2], t[3], t[4], {t[5], t[6], t[7], eps}}, launcher);
#endif
  if (operation == 1) {
    const Backward job{with(t[11]), {t[7], t[8], t[9], eps}, t[4], t[5], t[6], t[0], t[1],
                       {f, t[3], t[10], t[2]}, t[12], t[13], t[14], t[15]};
#ifdef ONLY_FP32_BACKWARD
    cuda::launch_as<float>(cuda::BackwardOperation<float>(job), job.problem, launcher);
#else
    cuda::launch(job, launcher);
#endif
  }
}

std::vector<Buffer> read_tensors() {
  std::vector<Buffer> tensors(number());
  for (Buffer& tensor : tensors) {
    const int64_t bytes = number(), misalignment = number();
    tensor.stride = number();
    if (bytes < 0) continue;
    tensor.allocate(bytes, misalignment);
    if (std::fread(tensor.data, 1, bytes, stdin) != size_t(bytes)) std::exit(1);
  }
  return tensors;
}

std::vector<Buffer> run_blend(const Launcher& launcher) {
  const bool is_double = number();
  const int64_t domains = number(), images = number(), channels = number(), rank = number(), seen = number();
  const double eps = number<double>(), depth = number<double>(), pace = number<double>(), heed = number<double>();
  const int64_t positions = number();
  std::vector<Buffer> t = read_tensors();
#ifndef ONLY_FP32_BACKWARD
  cuda::launch(Blend{is_double, domains, images, channels, rank, t[0], t[1], t[2], t[3], t[4], t[5], t[6], t[8], t[9],
                     t[10], t[11], t[12], t[13], t[14], t[15], seen, eps, depth, pace, heed, t[16], t[17], t[18], t[19],
                     positions, t[20], t[21], t[22], t[23], t[24], t[25], t[7]},
               launcher);
#endif
  return t;
}

std::vector<Buffer> run_sweep(int64_t operation, Launcher& launcher) {
  if (number()) launcher.enough_blocks = 1;  // as if large
  const Activation activation{Activation::Kind(number()), number<double>()};
  const double eps = number<double>();
  const Problem problem{Dtype(number()), number(), number(), number(), number(), number() != 0};
  std::vector<Buffer> tensors = read_tensors();
  run(operation, problem, eps, activation, tensors, launcher);
  return tensors;
}

int main() {
  for (;;) {
    const int64_t operation = number();
    host::failed_assertion = nullptr;
    Launcher launcher{cuda::kEnoughBlocks};
    const std::vector<Buffer> tensors = operation == 4 ? run_blend(launcher) : run_sweep(operation, launcher);
    std::printf("%d %s\n", launcher.launches, host::failed_assertion ? host::failed_assertion : "");
    for (const Buffer& tensor : tensors)
      if (tensor.data) std::fwrite(tensor.data, 1, tensor.bytes, stdout);
    std::fflush(stdout);
  }
}
