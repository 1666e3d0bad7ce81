// Registers the CPU kernels under MABN_NAMESPACE, which names the instruction set.
#include <torch/csrc/stable/ops.h>

#include "../common/layer.h"
#include "../common/unpack.h"
#include "kernels.h"

namespace mabn::cpu {

void parallel_for(int64_t count, int64_t grain, const std::function<void(int64_t, int64_t)>& work) {
  torch::stable::parallel_for(0, count, grain, work);
}

int64_t thread_count() { return torch::stable::get_num_threads(); }

struct Device {
  template <class Job>
  static void run(const Job& job, const Tensor& like) {
    STD_TORCH_CHECK(like.is_cpu(), "expected tensors on a CPU");  // a layer's operators take any device's
    if constexpr (requires { job.problem; }) check_domains(job.problem);
    cpu::run(job);
  }
};

}  // namespace mabn::cpu

MABN_REGISTER_OPERATORS(MABN_NAMESPACE, CPU, mabn::cpu::Device)
MABN_REGISTER_LAYER(MABN_NAMESPACE, mabn::cpu::Device)
