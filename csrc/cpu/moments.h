// Each image's mean and variance in each channel, gathered from a convolution's sums while they are in the cache.
//
// A kernel cuts its pixels into shares, each of which one thread walks in order. The share that has an image's first
// pixel works in the result itself. It may leave a rest to the next ones, so each has room for one such part.
#pragma once

#include <vector>

#include "buffer.h"
#include "rows.h"

namespace mabn::cpu {

// How far a thread has come in one share, for some channels.
struct Progress {
  int64_t share, image = -1, pixels = 0;
  bool is_rest = false;
};

template <class A>
class Moments {
  using V = Lanes<A>;

  // Of some of an image's pixels. Their squared deviations are divided by the count of all.
  struct Part {
    A *mean, *var;
  };

 public:
  Moments(const Convolution& job, int64_t shares)
      : y_(job.y),
        result_(static_cast<A*>(job.finish.moments)),
        rests_(result_ ? 2 * shares * y_.channels : 0),
        ends_(result_ ? shares : 0) {}

  // `rows` are as the writer takes them, and `offset` is added to them.
  [[gnu::noinline]] void add(const A* rows, int64_t row_stride, const A* offset, const Patch patch, Progress& at) {
    if (at.image != patch.image) at = {at.share, patch.image, 0, patch.pixel > 0};
    const Part to = at.is_rest ? rest(at.share) : of_image(patch.image);
    const A each = A(1) / patch.pixels, whole = A(1) / y_.pixels();
    for (int64_t c = 0; c < patch.channels; c += kLanes<A>) {
      // About the first value, so that a large mean cannot cancel the variance.
      const V pivot = load_raw<V>(rows + c);
      V sums{}, squares{};
      for (int64_t i = 1; i < patch.pixels; ++i) {
        const V apart = load_raw<V>(rows + i * row_stride + c) - pivot;
        sums += apart, squares += apart * apart;
      }
      const V var = (squares - sums * each * sums) * whole, mean = pivot + sums * each + load_raw<V>(offset + c);
      join(to, patch.channel + c, patch.channels - c, at.pixels, patch.pixels, mean, var < 0 ? V{} : var);
    }
    at.pixels += patch.pixels;
    if (at.is_rest && patch.channel == 0) ends_[at.share] = at;
  }

  // Once every thread is done.
  void join_rests() const {
    std::vector<int64_t> held(ends_.empty() ? 0 : y_.count, y_.pixels());
    for (const Progress& end : ends_)
      if (end.is_rest) held[end.image] -= end.pixels;
    for (const Progress& end : ends_) {
      if (!end.is_rest) continue;
      const Part from = rest(end.share);
      for (int64_t c = 0, left = y_.channels; left > 0; c += kLanes<A>, left -= kLanes<A>)
        join(of_image(end.image), c, left, held[end.image], end.pixels, load_first(from.mean + c, left),
             load_first(from.var + c, left));
      held[end.image] += end.pixels;
    }
  }

 private:
  Part of_image(int64_t n) const { return {result_ + n * y_.channels, result_ + (y_.count + n) * y_.channels}; }
  Part rest(int64_t share) const {
    A* const mean = rests_.data() + 2 * share * y_.channels;
    return {mean, mean + y_.channels};
  }

  // Chan's update, of a part that holds some pixels by some more.
  MABN_INLINE void join(Part to, int64_t c, int64_t left, int64_t held, int64_t more, V mean, V var) const {
    if (held) {
      const A share = A(more) / (held + more);
      const V old = load_first(to.mean + c, left), apart = mean - old;
      mean = old + share * apart;
      var += load_first(to.var + c, left) + share * held / y_.pixels() * apart * apart;
    }
    store_first(to.mean + c, mean, left), store_first(to.var + c, var, left);
  }

  const Images y_;
  A* const result_;
  const Buffer<A> rests_;
  std::vector<Progress> ends_;  // of each share's rest
};

}  // namespace mabn::cpu
