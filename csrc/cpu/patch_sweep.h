// A sweep over a convolution's result, which never reaches memory: the body gets each patch while it is in the cache.
//
// Partial sums are kept for each of the kernel's shares, and are added as in sweep.h.
#pragma once

#include "rows.h"
#include "sweep.h"

namespace mabn::cpu {

using Pair = std::array<const void*, 2>;

// Runs body(site, the convolution's values there). Channels are last, in multiples of kSinkChannels.
template <class A, class Body>
class PatchSweep final : public Sink {
  static constexpr int N = kLanes<A>;

 public:
  // The body's dense tensors may be null.
  PatchSweep(const Problem& problem, Pair read, Pair written, const Body& body)
      : problem_(problem), streams_(should_stream<A>(problem, on_cache_lines(written[0], written[1]))), body_(body) {
    touched = {read[0], read[1], streams_ ? nullptr : written[0]};
    for (int64_t image = 1; problem.domain && image < problem.images; ++image)
      changes_[image] = changes_[image - 1] + (problem.domain[image] != problem.domain[image - 1]);
  }

  void open(int64_t shares) override {
    domains_.assign(shares + changes_.back(), 0);
    partial_ = Buffer<A>(domains_.size() * width_);
    std::fill_n(partial_.data(), domains_.size() * width_, A(0));
  }

  void take(const void* rows, int64_t row_stride, const Patch& patch, int64_t share) override {
    const int64_t slot = share + changes_[patch.image], domain = problem_.domain ? problem_.domain[patch.image] : 0;
    if (patch.channel == 0) domains_[slot] = domain;
    const int64_t wide = patch.channels - patch.channels % (N * kWidth<A>);
    const A* values = static_cast<const A*>(rows);
    A* sums = partial_.data() + slot * width_;
    columns<kWidth<A>>(body_, values, row_stride, patch, 0, wide, domain, sums);
    if (wide < patch.channels) columns<1>(body_, values, row_stride, patch, wide, patch.channels, domain, sums);
  }

  void close() override {
    for (size_t slot = 0; slot < domains_.size(); ++slot)
      for (int64_t i = 0; i < width_; ++i) totals[domains_[slot] * width_ + i] += partial_.data()[slot * width_ + i];
  }

 private:
  // Its arguments come by value, so that the compiler knows that no store changes them.
  template <int K>
  [[gnu::noinline]] void columns(const Body body, const A* rows, int64_t row_stride, const Patch patch, int64_t begin,
                                 int64_t end, int64_t domain, A* sums) const {
    using At = Site<A, A, N, K, true>;
    const int64_t channels = problem_.channels, first = patch.image * problem_.positions + patch.pixel;
    const bool streams = streams_;
    for (int64_t i = 0, line = first; i < patch.pixels; ++i, line += patch.step, rows += row_stride)
      for (int64_t c = begin; c < end; c += N * K) {
        const At at{line * channels, line * channels / 8, patch.channel + c, domain * channels, streams};
        const auto terms = body(at, bundle<K>([&](int k) MABN_ALWAYS { return load_raw<Lanes<A>>(rows + c + k * N); }));
        terms.first.add_to(sums + at.column), terms.second.add_to(sums + channels + at.column);
      }
  }

  const Problem problem_;
  const bool streams_;
  const Body body_;
  const int64_t width_ = 2 * problem_.channels;
  // Of domain, up to each image. Shares follow the images' order, so adding the two gives a slot of one domain.
  std::vector<int64_t> changes_ = std::vector<int64_t>(problem_.images);
  std::vector<int64_t> domains_;  // each slot's
  Buffer<A> partial_{0};          // [slots, 2, channels]

 public:
  std::vector<double> totals = std::vector<double>(problem_.domains * width_);  // as `sweep` returns them
};

}  // namespace mabn::cpu
