// Convolutions with a filter for each channel. They are bound by memory, so they read channels last in order and
// in place. Of planes, a thread first copies a band of rows and a few channels to its cache, channels last.
#include <span>
#include <vector>

#include "kernels.h"
#include "writer.h"

namespace mabn::cpu {
namespace {

constexpr int64_t kBandPixels = 400, kGroupBytes = 128;  // of a piece of work; only planes come in groups
constexpr int64_t kGrain = 16 << 10;                      // outputs below which a second thread doesn't pay

// Along one axis, the taps of each output that meet an input.
class Meetings {
 public:
  struct Meeting {
    int64_t tap, input;
  };

  Meetings(Axis a, int64_t inputs, int64_t outputs, bool transposed) : starts_(outputs + 1) {
    all_.reserve(outputs * a.taps);
    for (int64_t output = 0; output < outputs; starts_[++output] = all_.size())
      for (int64_t tap = 0; tap < a.taps; ++tap) {
        const int64_t spread = output + a.padding - tap;
        const int64_t input = !transposed         ? output * a.stride + tap - a.padding
                              : spread % a.stride ? -1
                                                  : spread / a.stride;
        if (input >= 0 && input < inputs) all_.push_back({tap, input});
      }
  }

  std::span<const Meeting> of(int64_t first, int64_t end) const {
    return {all_.data() + starts_[first], all_.data() + starts_[end]};
  }
  std::span<const Meeting> of(int64_t output) const { return of(output, output + 1); }

 private:
  std::vector<Meeting> all_;
  std::vector<int64_t> starts_;
};

// Some rows of one image, channels last, from some channel on.
template <class A>
class Band {
 public:
  void take(const Images& x, int64_t image, int64_t top, int64_t bottom, int64_t channel, int64_t channels) {
    stride = x.channels_last ? x.channels : divide_up(channels, kLanes<A>) * kLanes<A>, width_ = x.width, top_ = top;
    data_ = static_cast<const A*>(x.data) + x.offset(image, top * x.width, channel);
    if (x.channels_last || top >= bottom) return;
    if (const int64_t size = (bottom - top) * x.width * stride; room_ < size) copy_ = Buffer<A>(room_ = size);
    read_rows(x, {image, top * x.width, (bottom - top) * x.width, 1, channel, channels}, copy_.data(), stride);
    data_ = copy_.data();
  }

  const A* at(int64_t row, int64_t column) const { return data_ + ((row - top_) * width_ + column) * stride; }

  int64_t stride;  // of pixels

 private:
  const A* data_;
  int64_t width_, top_, room_ = 0;
  Buffer<A> copy_{0};
};

// Some rows and channels of one image of the result.
struct Piece {
  int64_t share, image, top, bottom, channel, channels;
};

template <class A>
struct Division {
  const Images x, y;
  const int64_t bands = std::min(
      y.height, std::max<int64_t>(divide_up(y.pixels(), kBandPixels), x.count == 1 && x.channels_last ? 2 : 1));
  const int64_t group = x.channels_last ? x.channels : kGroupBytes / sizeof(A), groups = divide_up(x.channels, group);

  // Each thread calls start() once, and what that returns on each of its pieces, with the band of x that it reads.
  void for_each(const Meetings& down, const auto& start) const {
    const int64_t grain = divide_up(kGrain * bands, y.pixels() * group);
    parallel_for(y.count * bands * groups, grain, [&](int64_t begin, int64_t end) {
      Band<A> band;
      auto work = start();
      for (int64_t item = begin; item < end; ++item) {
        const int64_t share = item / groups, channel = item % groups * group, place = share % bands;
        const Piece piece{share, share / bands, y.height * place / bands, y.height * (place + 1) / bands,
                          channel, std::min(group, x.channels - channel)};
        int64_t top = x.height, bottom = 0;
        for (const auto meeting : down.of(piece.top, piece.bottom))
          top = std::min(top, meeting.input), bottom = std::max(bottom, meeting.input + 1);
        band.take(x, piece.image, std::min(top, bottom), bottom, piece.channel, piece.channels);
        work(piece, band);
      }
      finish_streaming();
    });
  }
};

// step(first, vectors, left) over `channels`, a few vectors at a time. `left` counts the channels in the last.
template <class A>
MABN_INLINE void in_vectors(int64_t channels, const auto& step) {
  constexpr int N = kLanes<A>;
  int64_t c = 0;
  for (; c + 4 * N <= channels; c += 4 * N) step(c, kConstant<4>, kConstant<N>);
  for (; c + 2 * N <= channels; c += 2 * N) step(c, kConstant<2>, kConstant<N>);
  for (; c < channels; c += N) step(c, kConstant<1>, channels - c);
}

// As [taps, stride], completed with zeros.
template <class A>
Buffer<A> arranged_filters(const Convolution& job, int64_t stride) {
  const Weight w = job.weight;
  Buffer<A> filters(job.down.taps * job.across.taps * stride);
  for (int64_t tap = 0; tap < job.down.taps * job.across.taps; ++tap) {
    const A* from =
        static_cast<const A*>(w.data) + tap / job.across.taps * w.row_stride + tap % job.across.taps * w.column_stride;
    A* to = filters.data() + tap * stride;
    for (int64_t c = 0; c < job.x.channels; ++c) to[c] = from[c * w.output_stride];
    std::fill(to + job.x.channels, to + stride, A(0));
  }
  return filters;
}

// The sums of a few outputs. `taps` pairs the first one's inputs with their weights, and each next one's lie `step`
// further. Meanwhile it fetches the inputs that come next and, unless `y` is null, where the sums will go.
template <class A, int Pixels>
[[gnu::noinline]] void add_taps(std::span<const std::pair<const A*, const A*>> taps, int64_t step, int64_t channels,
                                A* rows, int64_t row_stride, const A* y, int64_t y_step) {
  using V = Lanes<A>;
  for (int64_t c = 0; c < channels; c += kLanes<A>) {
    if (!taps.empty())
      unrolled<Pixels>([&](int i) MABN_ALWAYS {
        __builtin_prefetch(taps.back().first + c + (i + 2 * Pixels) * step, 0, 2);
        if (y) __builtin_prefetch(y + c + i * y_step, 0, 2);
      });
    V sums[Pixels] = {};
    const auto add = [&](auto left) MABN_ALWAYS {
      for (const auto& [x, filter] : taps) {
        const V w = load_raw<V>(filter + c);
        unrolled<Pixels>([&](int i) MABN_ALWAYS { sums[i] += w * load_first(x + c + i * step, left); });
      }
    };
    c + kLanes<A> <= channels ? add(kConstant<kLanes<A>>) : add(channels - c);
    unrolled<Pixels>([&](int i) MABN_ALWAYS { store_raw(rows + i * row_stride + c, sums[i], false); });
  }
}

template <class A>
void launch(const Convolution& job) {
  constexpr int kLine = Buffer<A>::kLine;
  const Images x = job.x, y = job.y;
  const Meetings down(job.down, x.height, y.height, job.transposed);
  const Meetings across(job.across, x.width, y.width, job.transposed);
  const Division<A> division{x, y};
  Writer<A> writer(job, y.count * division.bands);
  const int64_t filter_stride = divide_up(x.channels, kLine) * kLine;
  const int64_t row_stride = divide_up(division.group, kLine) * kLine;
  const Buffer<A> filters = arranged_filters<A>(job, filter_stride);
  // Outputs this far apart have the same taps, on inputs that far apart.
  const int64_t period = job.transposed ? job.across.stride : 1, advance = job.transposed ? 1 : job.across.stride;
  // Planes are written in long runs, and channels last while the sums are in the first cache.
  const int64_t lines = y.channels_last ? 1 : divide_up(y.height, division.bands);
  const A* target = y.channels_last && !writer.streams ? static_cast<const A*>(y.data) : nullptr;
  division.for_each(down, [&] {
    return [&, rows = Buffer<A>(lines * y.width * row_stride),
            taps = std::vector<std::pair<const A*, const A*>>(job.down.taps * job.across.taps)](
               const Piece piece, const Band<A>& band) mutable {
      Progress progress{piece.share};
      for (int64_t row = piece.top; row < piece.bottom; ++row) {
        for (int64_t phase = 0; phase < period; ++phase)
          for (int64_t column = phase, count; column < y.width; column += count * period) {
            const auto meetings = across.of(column);
            const auto is_alike = [&](int64_t n) {
              const int64_t last = column + (n - 1) * period;
              return last < y.width && !meetings.empty() && across.of(last).size() == meetings.size() &&
                     across.of(last)[0].tap == meetings[0].tap;
            };
            count = is_alike(6) ? 6 : is_alike(3) ? 3 : 1;
            size_t used = 0;
            for (const auto r : down.of(row))
              for (const auto c : meetings)
                taps[used++] = {band.at(r.input, c.input),
                                filters.data() + (r.tap * job.across.taps + c.tap) * filter_stride + piece.channel};
            const auto add = count == 6 ? add_taps<A, 6> : count == 3 ? add_taps<A, 3> : add_taps<A, 1>;
            A* sums = rows.data() + ((row - piece.top) % lines * y.width + column) * row_stride;
            const int64_t at = y.offset(piece.image, row * y.width + column, piece.channel);
            add({taps.data(), used}, advance * band.stride, piece.channels, sums, period * row_stride,
                target ? target + at : nullptr, period * y.channels);
          }
        if (const int64_t held = (row - piece.top) % lines + 1; held == lines || row + 1 == piece.bottom)
          writer.write(rows.data(), row_stride,
                       {piece.image, (row + 1 - held) * y.width, held * y.width, 1, piece.channel, piece.channels},
                       progress);
      }
    };
  });
  writer.close();
}

template <class A>
void launch(const Correlation& job) {
  using V = Lanes<A>;
  const Images x = job.x, dy = job.dy;
  const Meetings down(job.down, x.height, dy.height, false);
  const Axis across = job.across;
  const int64_t taps = job.down.taps * across.taps;
  Division<A>{x, dy}.for_each(down, [&] {
    return [&, gradients = Band<A>()](const Piece piece, const Band<A>& band) mutable {
      gradients.take(dy, piece.image, piece.top, piece.bottom, piece.channel, piece.channels);
      A* share = static_cast<A*>(job.shares) + piece.share * taps * x.channels + piece.channel;
      for (int64_t tap = 0; tap < taps; ++tap) std::fill_n(share + tap * x.channels, piece.channels, A(0));
      const int64_t x_step = across.stride * band.stride, dy_step = gradients.stride;
      for (int64_t row = piece.top; row < piece.bottom; ++row)
        for (const auto r : down.of(row))
          for (int64_t tap = 0; tap < across.taps; ++tap) {
            const int64_t lead = across.padding - tap, first = divide_up(std::max<int64_t>(lead, 0), across.stride);
            const int64_t count =
                std::min(divide_up(std::max<int64_t>(x.width + lead, 0), across.stride), dy.width) - first;
            const A *values = band.at(r.input, first * across.stride - lead), *slopes = gradients.at(row, first);
            A* totals = share + (r.tap * across.taps + tap) * x.channels;
            in_vectors<A>(piece.channels, [&](int64_t c, auto vectors, auto left) MABN_ALWAYS {
              V sums[vectors] = {};
              const A *value = values + c, *slope = slopes + c;
              for (int64_t i = 0; i < count; ++i, value += x_step, slope += dy_step)
                unrolled<vectors>([&](int j) MABN_ALWAYS {
                  sums[j] += load_first(value + j * kLanes<A>, left) * load_first(slope + j * kLanes<A>, left);
                });
              unrolled<vectors>([&](int j) MABN_ALWAYS {
                A* total = totals + c + j * kLanes<A>;
                store_first(total, load_first(total, left) + sums[j], left);
              });
            });
          }
    };
  });
}

}  // namespace

int64_t depthwise_shares(const Correlation& job) { return job.x.count * Division<float>{job.x, job.dy}.bands; }

void run_depthwise(const Convolution& job) { job.is_double ? launch<double>(job) : launch<float>(job); }
void run_depthwise(const Correlation& job) { job.is_double ? launch<double>(job) : launch<float>(job); }

}  // namespace mabn::cpu
