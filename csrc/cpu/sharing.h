// A parallel loop for items whose cost varies: with their zeros, or with the core that they fall to.
#pragma once

#include <atomic>
#include <vector>

#include "kernels.h"
#include "simd.h"

namespace mabn::cpu {

// Each thread calls run(for_each) once, and for_each(work) calls work(item) on the items that the thread gets.
// It takes its own share in order, which keeps neighbours in one cache, and then others' from their ends.
void share_out(int64_t count, const auto& run) {
  std::vector<std::atomic<bool>> taken(count);
  parallel_for(count, 1, [&](int64_t begin, int64_t end) {
    run([&](const auto& work) {
      for (int64_t n = 0; n < count; ++n) {
        const int64_t item = begin + n < end ? begin + n : (count + end - 1 - n) % count;
        if (!taken[item].exchange(true, std::memory_order_relaxed)) work(item);
      }
    });
    finish_streaming();
  });
}

}  // namespace mabn::cpu
