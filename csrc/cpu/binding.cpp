// Registers the CPU kernels under MABN_NAMESPACE, which names the instruction set.
#include <torch/csrc/stable/ops.h>

#include "../common/unpack.h"
#include "kernels.h"

namespace mabn::cpu {

void parallel_for(int64_t count, int64_t grain, const std::function<void(int64_t, int64_t)>& work) {
  torch::stable::parallel_for(0, count, grain, work);
}

struct Device {
  template <class Job>
  static void run(const Job& job, const Tensor&) {
    const Problem& problem = job.problem;
    for (int64_t image = 0; problem.domain && image < problem.images; ++image)
      if (problem.domain[image] < 0 || problem.domain[image] >= problem.domains)
        throw std::out_of_range("domain index " + std::to_string(problem.domain[image]) + " is out of range for " +
                                std::to_string(problem.domains) + " domains");
    cpu::run(job);
  }
};

}  // namespace mabn::cpu

MABN_REGISTER_OPERATORS(MABN_NAMESPACE, CPU, mabn::cpu::Device)
