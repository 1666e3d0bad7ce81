#pragma once

#include <memory>

#include "simd.h"

namespace mabn::cpu {

// Uninitialised values that start on a cache line. A vector that straddles two lines is much slower to store.
template <class A>
class Buffer {
 public:
  static constexpr int kLine = kCacheLine / sizeof(A);

  explicit Buffer(int64_t count) : lines_(new Line[count / kLine + 1]) {}
  A* data() const { return lines_[0].values; }

 private:
  struct alignas(kCacheLine) Line { A values[kLine]; };
  std::unique_ptr<Line[]> lines_;
};

}  // namespace mabn::cpu
