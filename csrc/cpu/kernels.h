// The CPU kernels. Every domain index must lie in [0, domains).
#pragma once

#include <functional>
#include <stdexcept>
#include <string>

#include "../common/problem.h"

namespace mabn::cpu {

inline void check_domains(const Problem& problem) {
  for (int64_t image = 0; problem.domain && image < problem.images; ++image)
    if (problem.domain[image] < 0 || problem.domain[image] >= problem.domains)
      throw std::out_of_range("domain index " + std::to_string(problem.domain[image]) + " is out of range for " +
                              std::to_string(problem.domains) + " domains");
}

void run(const Forward& job);
void run(const Backward& job);
void run(const DoubleBackward& job);
void run(const Statistics& job);
void run(const Blend& job);

// Supplied by the binding: covers [0, count) with ranges of at least `grain`, on torch's threads.
void parallel_for(int64_t count, int64_t grain, const std::function<void(int64_t, int64_t)>& work);
int64_t thread_count();

}  // namespace mabn::cpu
