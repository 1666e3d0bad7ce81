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

  // Fetches what a write of a vector of channels will touch. The pixels may lie past the end.
  MABN_INLINE void prefetch(int64_t image, int64_t pixel, int64_t pixels, int64_t channel) const {
    for (int64_t i = 0; i < pixels && y_.channels_last; ++i) {
      const int64_t at = y_.offset(image, pixel + i, channel);
      for (const void* data : touched)
        if (data) __builtin_prefetch(static_cast<const A*>(data) + at, 0, 2);
    }
  }

  void close() const { finish_.sink ? finish_.sink->close() : moments_.join_rests(); }

  const bool streams;  // past the cache, so a kernel fetches no target, and ends with finish_streaming()
  const Touched touched;

 private:
  const Images y_;
  const Finish finish_;
  const int64_t width_;           // of a row of coefficients: the channels, and a vector of zeros
  const Buffer<A> coefficients_;  // the offsets, then each domain's scales and shifts
  Moments<A> moments_;
};

}  // namespace mabn::cpu
