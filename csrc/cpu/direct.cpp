// Convolutions as plain sums that skip their input's zeros. A ReLU leaves about half of an activation zero,
// and of its gradients too.
//
// A thread takes a block of pixels and a group of outputs, and adds up their product a chunk at a time (chunk.h).
#include <unistd.h>

#include <memory>
#include <vector>

#include "chunk.h"
#include "sharing.h"
#include "writer.h"

namespace mabn::cpu {
namespace {

constexpr int64_t kBlockPixels = 384;  // enough to repay copying a chunk, few enough to stay in the cache
constexpr int64_t kFewestPixels = 96;  // for a thread of its own
constexpr int64_t kBatchPixels = 24, kBatchOfPlanes = 192;  // written at once, from the first cache if they can be

// Along one axis, outputs that share their taps. Each reads `taps` neighbouring inputs.
struct Walk {
  struct Series {
    int64_t first, step;
    int64_t operator[](int64_t i) const { return first + i * step; }
  };
  int64_t count, taps;
  Series output, input, tap;

  static Walk forward(Axis a, int64_t outputs) { return {outputs, a.taps, {0, 1}, {-a.padding, a.stride}, {0, 1}}; }

  // A transpose has a walk for each remainder by the stride.
  static Walk transposed(Axis a, int64_t outputs, int64_t remainder) {
    const int64_t lowest = (remainder + a.padding) % a.stride, taps = divide_up(a.taps - lowest, a.stride);
    return {divide_up(outputs - remainder, a.stride), taps, {remainder, a.stride},
            {(remainder + a.padding) / a.stride - (taps - 1), 1}, {lowest + (taps - 1) * a.stride, -a.stride}};
  }
};

// What the threads share. An output's terms run over its taps, and within a tap over the channels.
template <class A>
struct Product {
  using C = Chunk<A>;

  const Convolution& job;
  const Walk down, across;
  const int64_t taps = down.taps * across.taps;
  const bool is_scattered = is_stem(job);  // then all the terms are one run, each with a place of its own
  const int64_t runs = is_scattered ? 1 : taps, run_terms = job.x.channels * (is_scattered ? taps : 1);
  const int64_t run_chunks = divide_up(run_terms, C::kDepth), chunks = runs * run_chunks;
  const int64_t pixels = job.y.count * down.count * across.count, blocks = count_blocks();
  const int64_t width = group_width(), groups = divide_up(job.y.channels, width);
  const std::vector<int64_t> weight_places =
      find_places(job.weight.row_stride, job.weight.column_stride, job.weight.input_stride, true);
  const std::vector<int64_t> x_places =
      is_scattered ? find_places(job.x.offset(0, job.x.width, 0), job.x.offset(0, 1, 0), job.x.offset(0, 0, 1), false)
                   : std::vector<int64_t>();
  const std::vector<A> padding = std::vector<A>(job.x.channels);
  mutable Writer<A> writer{job, blocks};

  int64_t first_term(int64_t chunk) const { return chunk / run_chunks * run_terms + chunk % run_chunks * C::kDepth; }

  const A* weights(int64_t chunk, int64_t output) const {
    return job.weight.at<A>(output) + weight_places[first_term(chunk)];
  }

 private:
  // Several come in an even number, so that neither of two threads waits.
  int64_t count_blocks() const {
    const int64_t count = divide_up(pixels, kBlockPixels);
    const bool is_one_piece = job.y.channels <= C::kStrip && pixels >= 2 * kFewestPixels;
    return count > 1 || is_one_piece ? count + count % 2 : count;
  }

  // Two strips fill 32 KB, so they need a first cache that is larger. They also halve the pieces of work.
  int64_t group_width() const {
#ifdef _SC_LEVEL1_DCACHE_SIZE
    static const bool is_roomy = sysconf(_SC_LEVEL1_DCACHE_SIZE) > 32 << 10;
    const int64_t pieces = blocks * divide_up(job.y.channels, C::kWidth), threads = thread_count();
    const bool is_balanced = pieces % threads == 0 || pieces >= 4 * threads;
    if (is_roomy && is_balanced && job.y.channels % C::kStrip == 0) return C::kWidth;
#endif
    return C::kStrip;
  }

  std::vector<int64_t> find_places(int64_t row_stride, int64_t column_stride, int64_t channel_stride,
                                   bool by_tap) const {
    std::vector<int64_t> places(taps * job.x.channels);
    for (int64_t r = 0, term = 0; r < down.taps; ++r)
      for (int64_t c = 0; c < across.taps; ++c) {
        const int64_t tap = (by_tap ? down.tap[r] : r) * row_stride + (by_tap ? across.tap[c] : c) * column_stride;
        for (int64_t i = 0; i < job.x.channels; ++i) places[term++] = tap + i * channel_stride;
      }
    return places;
  }
};

// One thread's memory, which it keeps between calls: fresh pages would cost more than a small layer does.
template <class A>
class Worker {
  using C = Chunk<A>;
  using StripRow = typename C::StripRow;
  static constexpr int N = kLanes<A>;
  static constexpr int64_t kSlots = kBlockPixels + C::kAhead;

  // A block's pixels in one row of one image, of which the first has this slot.
  struct Line {
    Patch y;
    int64_t slot;
  };

 public:
  void take_block(const Product<A>& p, int64_t block) {
    const Images x = p.job.x, y = p.job.y;
    const int64_t first = p.pixels * block / p.blocks;
    block_ = block, pixels_ = p.pixels * (block + 1) / p.blocks - first;
    lines_.clear();
    sources_.assign(p.runs * kSlots, p.padding.data());
    for (int64_t slot = 0; slot < pixels_; slot += lines_.back().y.pixels) {
      const int64_t line = (first + slot) / p.across.count, column = (first + slot) % p.across.count;
      const int64_t image = line / p.down.count, row = line % p.down.count;
      const int64_t count = std::min(p.across.count - column, pixels_ - slot);
      const Patch to{image, p.down.output[row] * y.width + p.across.output[column], count, p.across.output.step, 0, 0};
      lines_.push_back({to, slot});
      // With planes, each pixel fetches a run of one plane, and together they fetch the pixels that come next.
      for (int64_t i = 0; i < count; ++i)
        targets_[slot + i] = y.channels_last ? y.offset(image, to.pixel + i * to.step, 0)
                                             : y.offset(image, to.pixel + i / C::kStrip * C::kStrip, i % C::kStrip);
      if (!x.channels_last && !p.is_scattered) {
        copy_planes(x, {image, column, count, 1, 0, x.channels}, slot);
        continue;
      }
      for (int64_t run = 0; run < p.runs; ++run) {
        const int64_t r = p.down.input[row] + run / p.across.taps, c = p.across.input[column] + run % p.across.taps;
        for (int64_t i = 0, at = c; i < count && r >= 0 && r < x.height; ++i, at += p.across.input.step)
          if (at >= 0 && at < x.width)
            sources_[run * kSlots + slot + i] = static_cast<const A*>(x.data) + x.offset(image, r * x.width + at, 0);
      }
    }
  }

  void compute_group(const Product<A>& p, int64_t group) {
    const Convolution& job = p.job;
    const int64_t output = group * p.width, outputs = std::min(p.width, job.y.channels - output);
    progress_ = {block_};
    if (p.chunks == 0) {
      std::memset(sums_, 0, sizeof sums_);
      write(p, 0, pixels_, output, outputs, sums_);
    }
    for (int64_t index = 0; index < p.chunks; ++index) {
      const bool is_last = index + 1 == p.chunks;
      const int64_t term = p.first_term(index), depth = p.first_term(index + 1) - term;
      C chunk{.depth = depth, .vectors = divide_up(outputs, N),
              .sources = &sources_[index / p.run_chunks * kSlots],
              .start = p.is_scattered ? 0 : index % p.run_chunks * C::kDepth,
              .places = p.is_scattered ? &p.x_places[term] : nullptr,
              .sums = sums_, .continues = index > 0, .targets = targets_, .written = {},
              .strip_step = job.y.offset(0, 0, C::kStrip),
              .upcoming_stride = std::max(job.weight.input_stride, job.weight.output_stride)};
      for (int64_t strip = 0, k = 0; k < outputs; ++strip, k += C::kStrip) {
        const int64_t next_output = is_last ? (group + 1) % p.groups * p.width : output;
        chunk.weights[strip] = strip_of(p, index, depth, output + k, weights_[strip]);
        chunk.upcoming[strip] = p.weights(is_last ? 0 : index + 1, next_output + k);
      }
      const bool skips_zeros = chunk.should_skip_zeros(pixels_);
      if (!is_last) {
        chunk.multiply(0, pixels_, skips_zeros);
        continue;
      }
      const A** written = chunk.written;
      for (const void* data : p.writer.touched)
        if (data) *written++ = static_cast<const A*>(data) + job.y.offset(0, 0, output);
      const int64_t batch = job.y.channels_last ? kBatchPixels : kBatchOfPlanes;
      for (int64_t begin = 0; begin < pixels_; begin += batch) {
        const int64_t end = std::min(begin + batch, pixels_);
        chunk.sums = sums_ + (index ? begin : 0);
        chunk.multiply(begin, end, skips_zeros);
        write(p, begin, end, output, outputs, chunk.sums);
      }
    }
  }

 private:
  void write(const Product<A>& p, int64_t begin, int64_t end, int64_t output, int64_t outputs,
             const typename C::Row* sums) {
    auto line = std::ranges::upper_bound(lines_, begin, {}, &Line::slot) - 1;
    for (; begin < end; ++line) {
      const Patch y = line->y;
      const int64_t count = std::min(line->slot + y.pixels, end) - begin;
      p.writer.write(reinterpret_cast<const A*>(sums), C::kWidth,
                     {y.image, y.pixel + (begin - line->slot) * y.step, count, y.step, output, outputs}, progress_);
      begin += count, sums += count;
    }
  }

  void copy_planes(const Images& x, const Patch& patch, int64_t slot) {
    // An odd number of lines spreads the pixels over the cache's sets.
    const int64_t stride = (divide_up(x.channels, Buffer<A>::kLine) | 1) * Buffer<A>::kLine;
    if (room_ < pixels_ * stride) copy_ = Buffer<A>(room_ = pixels_ * stride);
    read_rows(x, patch, copy_.data() + slot * stride, stride);
    for (int64_t i = slot; i < slot + patch.pixels; ++i) sources_[i] = copy_.data() + i * stride;
  }

  // A row of outputs for each of a chunk's terms: where they lie if the weight is packed, or else copied to `strip`.
  const StripRow* strip_of(const Product<A>& p, int64_t chunk, int64_t depth, int64_t output, StripRow* strip) {
    if (p.job.weight.strip_stride) return reinterpret_cast<const StripRow*>(p.weights(chunk, output));
    const int64_t term = p.first_term(chunk), stride = p.job.weight.output_stride;
    const int64_t outputs = std::min<int64_t>(p.job.y.channels - output, C::kStrip);
    const A* weight = p.job.weight.template at<A>(output);
    for (int64_t first = 0; first < depth; first += N) {
      const int64_t *places = &p.weight_places[term + first], rows = std::min<int64_t>(N, depth - first);
      bool is_run = true;
      for (int64_t i = 1; i < rows; ++i) is_run &= places[i] == places[0] + i;
      for (int64_t k = 0; k < outputs; k += N) {
        auto* to = &strip[first][k / N];
        if (stride == 1) {
          for (int64_t i = 0; i < rows; ++i) to[i * C::kStripVectors] = load_first(weight + places[i] + k, outputs - k);
        } else if (is_run) {
          transpose_square(weight + places[0] + k * stride, stride, outputs - k, rows, reinterpret_cast<A*>(to),
                           C::kStrip);
        } else {
          for (int64_t lane = 0; lane < N; ++lane) {
            const A* filter = weight + std::min(k + lane, outputs - 1) * stride;
            for (int64_t i = 0; i < rows; ++i) reinterpret_cast<A*>(to)[i * C::kStrip + lane] = filter[places[i]];
          }
        }
      }
    }
    return strip;
  }

  int64_t block_, pixels_, room_ = 0;
  Progress progress_;
  std::vector<Line> lines_;
  std::vector<const A*> sources_;  // [runs, slots]
  Buffer<A> copy_{0};              // the block's pixels, if x has planes
  int64_t targets_[kSlots];
  alignas(kCacheLine) StripRow weights_[C::kStrips][C::kDepth];
  alignas(kCacheLine) typename C::Row sums_[kBlockPixels];
};

template <class A>
void launch(const Product<A>& product) {
  share_out(product.blocks * product.groups, [&](const auto& for_each) {
    thread_local const auto worker = std::make_unique<Worker<A>>();
    int64_t held = -1;
    for_each([&](int64_t item) {
      const int64_t block = item / product.groups;
      if (std::exchange(held, block) != block) worker->take_block(product, block);
      worker->compute_group(product, item % product.groups);
    });
  });
  product.writer.close();
}

template <class A>
void launch(Convolution job) {
  if (is_pointwise(job.down) && is_pointwise(job.across))  // an image is then one long row
    for (Images* images : {&job.x, &job.y}) images->width *= std::exchange(images->height, 1);
  if (!job.transposed)
    return launch<A>({job, Walk::forward(job.down, job.y.height), Walk::forward(job.across, job.y.width)});
  for (int64_t i = 0; i < std::min(job.down.stride, job.y.height); ++i)
    for (int64_t j = 0; j < std::min(job.across.stride, job.y.width); ++j)
      launch<A>({job, Walk::transposed(job.down, job.y.height, i), Walk::transposed(job.across, job.y.width, j)});
}

}  // namespace

void run_direct(const Convolution& job) { job.is_double ? launch<double>(job) : launch<float>(job); }

}  // namespace mabn::cpu
