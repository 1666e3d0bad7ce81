// The CPU kernels. Every domain index must lie in [0, domains).
#pragma once

#include <functional>

#include "../common/problem.h"

namespace mabn::cpu {

void run(const Forward& job);
void run(const Backward& job);
void run(const DoubleBackward& job);
void run(const Statistics& job);
void run(const Distance& job);

// Supplied by the binding: covers [0, count) with ranges of at least `grain`, on torch's threads.
void parallel_for(int64_t count, int64_t grain, const std::function<void(int64_t, int64_t)>& work);

}  // namespace mabn::cpu
