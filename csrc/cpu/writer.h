// Takes rows of sums from the cache to a convolution's result, in either layout, and applies `Finish` on the way.
#pragma once

#include "moments.h"

namespace mabn::cpu {

template <class A>
class Writer {
 public:
  Writer(const Convolution& job, int64_t shares);

  // Row i holds pixel i's sums, in whole vectors. With a mask, the patch starts at a multiple of 8 channels.
  void write(const A* rows, int64_t row_stride, const Patch& patch, Progress& progress);
  void close() const { moments_.join_rests(); }

  const bool streams;  // past the cache, so a kernel fetches no target, and ends with finish_streaming()

 private:
  const Images y_;
  const Finish finish_;
  const int64_t width_;         // of a row of coefficients: the channels, and a vector of zeros
  const Buffer<A> coefficients_;  // the offsets, then each domain's scales and shifts
  Moments<A> moments_;
};

}  // namespace mabn::cpu
