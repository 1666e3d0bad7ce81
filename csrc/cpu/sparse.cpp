// Convolutions as plain sums that skip their input's zeros. A ReLU leaves about half of an activation zero,
// and of its gradients too.
//
// A thread takes a block of pixels and a group of outputs, and adds up their product a chunk at a time (chunk.h).
#include <algorithm>
#include <memory>
#include <utility>
#include <vector>

#include "chunk.h"
#include "sharing.h"

namespace mabn::cpu {
namespace {

constexpr int64_t kBlockPixels = 384;  // enough to repay copying a chunk, few enough to stay in the cache

// Along one axis, outputs that share their taps. Each reads `taps` neighbouring inputs.
struct Walk {
  struct Series {
    int64_t first, step;
    int64_t operator[](int64_t i) const { return first + i * step; }
  };
  int64_t count, taps;
  Series output, input, tap;

  static Walk forward(ConvolveSparse::Axis a) { return {a.output, a.taps, {0, 1}, {-a.padding, a.stride}, {0, 1}}; }

  // A transpose has a walk for each remainder by the stride.
  static Walk transposed(ConvolveSparse::Axis a, int64_t remainder) {
    const int64_t lowest = (remainder + a.padding) % a.stride, taps = (a.taps - lowest + a.stride - 1) / a.stride;
    return {(a.output - remainder + a.stride - 1) / a.stride, taps, {remainder, a.stride},
            {(remainder + a.padding) / a.stride - (taps - 1), 1}, {lowest + (taps - 1) * a.stride, -a.stride}};
  }
};

// One thread's work on a pair of walks.
template <class A>
class Worker {
  using C = Chunk<A>;
  static constexpr int64_t kSlots = kBlockPixels + C::kAhead;

 public:
  Worker(const ConvolveSparse& job, Walk down, Walk across) : job_(job), down_(down), across_(across) {
    for (int64_t slot = 0; slot < kSlots; ++slot) targets_[slot] = kept_[slot] = reinterpret_cast<A*>(sums_[slot]);
  }

  void take_block(int64_t first, int64_t pixels) {
    pixels_ = pixels;
    const int64_t line = first / across_.count;
    int64_t image = line / down_.count, i = line % down_.count, j = first % across_.count;
    for (int64_t slot = 0; slot < pixels; ++slot) {
      const int64_t target = (image * job_.down.output + down_.output[i]) * job_.across.output + across_.output[j];
      targets_[slot] = static_cast<A*>(job_.y) + target * job_.outputs;
      for (int64_t r = 0; r < down_.taps; ++r)
        for (int64_t c = 0; c < across_.taps; ++c)
          sources_[(r * across_.taps + c) * kSlots + slot] = source(image, down_.input[i] + r, across_.input[j] + c);
      if (++j < across_.count) continue;
      j = 0;
      if (++i == down_.count) i = 0, ++image;
    }
  }

  // The last group, and the last chunk of each tap, step back to stay whole. They then overlap the one before.
  void compute_group(int64_t wanted) {
    const int64_t output = std::min(wanted, job_.outputs - C::kWidth), overlap = wanted - output;
    const int64_t steps = taps_ * chunks_;
    const Weight w = job_.weight;
    for (int64_t step = 0; step < steps; ++step) {
      const bool last = step == steps - 1, writes_y = last && !overlap;
      gather<A>(weights_of(step, output), w.input_stride, w.output_stride, weights_);
      const C chunk{.weights = weights_,
                    .sources = &sources_[step / chunks_ * kSlots],
                    .channel = channel_of(step),
                    .counted = step % chunks_ * C::kDepth - channel_of(step),
                    .earlier = step ? sums_ : nullptr,
                    .targets = writes_y ? targets_ : kept_,
                    .output = writes_y ? output : 0,
                    .upcoming = last ? weights_of(0, output + C::kWidth) : weights_of(step + 1, output),
                    .upcoming_stride = std::max(w.input_stride, w.output_stride)};
      chunk.multiply(pixels_);
    }
    for (int64_t slot = 0; slot < pixels_; ++slot) {
      if (steps == 0) std::fill_n(targets_[slot] + wanted, C::kWidth - overlap, A(0));
      else if (overlap) std::copy_n(kept_[slot] + overlap, C::kWidth - overlap, targets_[slot] + wanted);
    }
  }

 private:
  int64_t channel_of(int64_t step) const { return std::min(step % chunks_ * C::kDepth, job_.inputs - C::kDepth); }

  const A* weights_of(int64_t step, int64_t output) const {
    const Weight w = job_.weight;
    const int64_t tap = step / chunks_;
    return static_cast<const A*>(w.data) + output * w.output_stride + channel_of(step) * w.input_stride +
           down_.tap[tap / across_.taps] * w.row_stride + across_.tap[tap % across_.taps] * w.column_stride;
  }

  const A* source(int64_t image, int64_t row, int64_t column) const {
    const int64_t height = job_.down.input, width = job_.across.input;
    if (row < 0 || row >= height || column < 0 || column >= width) return padding_.data();
    return static_cast<const A*>(job_.x) + ((image * height + row) * width + column) * job_.inputs;
  }

  const ConvolveSparse job_;
  const Walk down_, across_;
  const int64_t taps_ = down_.taps * across_.taps, chunks_ = (job_.inputs + C::kDepth - 1) / C::kDepth;
  const std::vector<A> padding_ = std::vector<A>(job_.inputs);
  std::vector<const A*> sources_ = std::vector<const A*>(taps_ * kSlots, padding_.data());  // [taps, slots]
  int64_t pixels_ = 0;
  A *targets_[kSlots], *kept_[kSlots];  // each pixel's place in y, and in sums_
  alignas(kCacheLine) typename C::Row weights_[C::kDepth], sums_[kSlots];
};

template <class A>
void launch(const ConvolveSparse& job, Walk down, Walk across) {
  const int64_t pixels = job.images * down.count * across.count, blocks = (pixels + kBlockPixels - 1) / kBlockPixels;
  const int64_t width = Chunk<A>::kWidth, groups = (job.outputs + width - 1) / width;
  share_out(blocks * groups, [&](const auto& for_each) {
    const auto worker = std::make_unique<Worker<A>>(job, down, across);
    int64_t held = -1;
    for_each([&](int64_t item) {
      const int64_t block = item / groups, first = pixels * block / blocks;
      if (std::exchange(held, block) != block) worker->take_block(first, pixels * (block + 1) / blocks - first);
      worker->compute_group(item % groups * width);
    });
  });
}

template <class A>
void launch(const ConvolveSparse& job) {
  if (!job.transposed) return launch<A>(job, Walk::forward(job.down), Walk::forward(job.across));
  for (int64_t i = 0; i < job.down.stride; ++i)
    for (int64_t j = 0; j < job.across.stride; ++j)
      launch<A>(job, Walk::transposed(job.down, i), Walk::transposed(job.across, j));
}

}  // namespace

void run(const ConvolveSparse& job) { job.is_double ? launch<double>(job) : launch<float>(job); }

}  // namespace mabn::cpu
