// Convolutions in groups of 1 (depthwise), 4 or 8 channels. They do little with each value, so they read channels last
// in order and in place. Of planes, a thread first copies a band of rows and a few channels to its cache in that order.
#include <span>
#include <vector>

#include "kernels.h"
#include "writer.h"

namespace mabn::cpu {
namespace {

constexpr int64_t kBandPixels = 400, kSliceBytes = 128;  // of a piece of work; only planes come in slices
constexpr int64_t kGrain = 16 << 10;                      // a tap's products below which a second thread doesn't pay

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
  const int64_t group = 1;
  const int64_t bands = std::min(
      y.height, std::max<int64_t>(divide_up(y.pixels(), kBandPixels), x.count == 1 && x.channels_last ? 2 : 1));
  const int64_t slice = x.channels_last ? x.channels : kSliceBytes / sizeof(A), slices = divide_up(x.channels, slice);

  // Each thread calls start() once, and what that returns on each of its pieces, with the band of x that it reads.
  void for_each(const Meetings& down, const auto& start) const {
    const int64_t grain = divide_up(kGrain * bands, y.pixels() * slice * group);
    parallel_for(y.count * bands * slices, grain, [&](int64_t begin, int64_t end) {
      Band<A> band;
      auto work = start();
      for (int64_t item = begin; item < end; ++item) {
        const int64_t share = item / slices, channel = item % slices * slice, place = share % bands;
        const Piece piece{share, share / bands, y.height * place / bands, y.height * (place + 1) / bands,
                          channel, std::min(slice, x.channels - channel)};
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

// As [vectors of outputs, taps, a group's inputs, lanes], completed with zeros.
template <class A, int Group>
Buffer<A> arranged_filters(const Convolution& job) {
  constexpr int N = kLanes<A>;
  const Weight w = job.weight;
  const int64_t group_stride = Group * (job.transposed ? w.input_stride : w.output_stride);
  Buffer<A> filters((job.x.channels + N) * job.down.taps * job.across.taps * Group);
  A* to = filters.data();
  for (int64_t first = 0; first < job.x.channels; first += N) {
    const int64_t lanes = std::min<int64_t>(job.x.channels - first, N);
    int64_t places[N];
    for (int64_t c = first; c < first + lanes; ++c)
      places[c - first] = c / Group * group_stride + c % Group * w.output_stride;
    for (int64_t row = 0; row < job.down.taps; ++row)
      for (int64_t column = 0; column < job.across.taps; ++column)
        for (int input = 0; input < Group; ++input, to += N) {
          const A* from =
              static_cast<const A*>(w.data) + row * w.row_stride + column * w.column_stride + input * w.input_stride;
          unrolled<N>([&](int lane) MABN_ALWAYS { to[lane] = lane < lanes ? from[places[lane]] : 0; });
        }
  }
  return filters;
}

// In each lane, that input of the lane's group. `groups` starts with the first lane's, and has `left` channels.
template <int Group, int Input, class A>
MABN_INLINE Lanes<A> spread(const A* groups, int64_t left) {
  if constexpr (Group >= kLanes<A>) {
    return groups[Input] - Lanes<A>{};
  } else {
    const Lanes<A> v = load_first(groups, left);
    return shuffled(v, v, [](int lane) { return lane / Group * Group + Input; });
  }
}

// The sums of a few outputs. `taps` pairs the first one's inputs with their weights, and each next one's lie `step`
// further. Meanwhile it fetches the inputs that come next and, unless `y` is null, where the sums will go.
template <class A, int Group, int Pixels>
[[gnu::noinline]] void add_taps(std::span<const std::pair<const A*, const A*>> taps, int64_t step, int64_t channels,
                                int64_t filter_size, A* rows, int64_t row_stride, const A* y, int64_t y_step) {
  constexpr int kParts = std::min(Group, 6 / Pixels);  // of each sum, so that enough are in flight
  using V = Lanes<A>;
  for (int64_t c = 0; c < channels; c += kLanes<A>) {
    if (!taps.empty())
      unrolled<Pixels>([&](int i) MABN_ALWAYS {
        __builtin_prefetch(taps.back().first + c + (i + 2 * Pixels) * step, 0, 2);
        if (y) __builtin_prefetch(y + c + i * y_step, 0, 2);
      });
    V sums[kParts][Pixels] = {};
    const auto add = [&](auto left) MABN_ALWAYS {
      for (const auto& [x, filter] : taps) {
        const A *groups[Pixels], *weights = opaque(filter + c * filter_size);
        unrolled<Pixels>([&](int i) MABN_ALWAYS { groups[i] = opaque(x + (c & -Group) + i * step); });
        unrolled<Group>([&](auto input) MABN_ALWAYS {
          const V w = load_raw<V>(weights + input * kLanes<A>);
          unrolled<Pixels>([&](int i) MABN_ALWAYS {
            sums[input % kParts][i] += w * spread<Group, input>(groups[i], left);
          });
        });
      }
    };
    c + kLanes<A> <= channels ? add(kConstant<kLanes<A>>) : add(channels - c);
    unrolled<Pixels>([&](int i) MABN_ALWAYS {
      unrolled<kParts - 1>([&](int part) MABN_ALWAYS { sums[0][i] += sums[part + 1][i]; });
      store_raw(rows + i * row_stride + c, sums[0][i], false);
    });
  }
}

template <class A, int Group>
void launch(const Convolution& job) {
  constexpr int kLine = Buffer<A>::kLine;
  const Images x = job.x, y = job.y;
  const Meetings down(job.down, x.height, y.height, job.transposed);
  const Meetings across(job.across, x.width, y.width, job.transposed);
  const Division<A> division{x, y, Group};
  Writer<A> writer(job, y.count * division.bands);
  const int64_t filter_size = job.down.taps * job.across.taps * Group;
  const int64_t row_stride = divide_up(division.slice, kLine) * kLine;
  const Buffer<A> filters = arranged_filters<A, Group>(job);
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
      const A* own = filters.data() + piece.channel * filter_size;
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
                taps[used++] = {band.at(r.input, c.input), own + (r.tap * job.across.taps + c.tap) * Group * kLanes<A>};
            const auto add = count == 6   ? add_taps<A, Group, 6>
                             : count == 3 ? add_taps<A, Group, 3>
                                          : add_taps<A, Group, 1>;
            A* sums = rows.data() + ((row - piece.top) % lines * y.width + column) * row_stride;
            const int64_t at = y.offset(piece.image, row * y.width + column, piece.channel);
            add({taps.data(), used}, advance * band.stride, piece.channels, filter_size, sums, period * row_stride,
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

void run_grouped(const Convolution& job, int64_t group) {
  const auto run = [&](auto width) { job.is_double ? launch<double, width>(job) : launch<float, width>(job); };
  if (group == 1) return run(kConstant<1>);
  group == 4 ? run(kConstant<4>) : run(kConstant<8>);
}

void run_depthwise(const Correlation& job) { job.is_double ? launch<double>(job) : launch<float>(job); }

}  // namespace mabn::cpu
