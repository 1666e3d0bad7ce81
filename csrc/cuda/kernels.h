// The CUDA kernels. Each call only enqueues work, on the current device.
#pragma once

#include "../common/problem.h"

namespace mabn::cuda {

// Supplied by the binding.
struct Queue {
  void* stream;
  // Device memory that lasts until the work enqueued by this call has run. Asked for at most once.
  virtual void* scratch(int64_t bytes) = 0;
};

void run(const Forward& job, Queue& queue);
void run(const Backward& job, Queue& queue);
void run(const DoubleBackward& job, Queue& queue);
void run(const Statistics& job, Queue& queue);
void run(const Blend& job, Queue& queue);

// Why the current device or its driver can't run these kernels, or null if it can.
const char* obstacle();

}  // namespace mabn::cuda
