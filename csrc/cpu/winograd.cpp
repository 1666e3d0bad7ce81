// Between its transforms, Winograd's algorithm is one matrix product for each point of a tile:
//
//   convolve:   [tiles, inputs] x [inputs, outputs]      correlate:   [outputs, tiles] x [tiles, inputs]
//
// A thread transforms the left factor for a block of tiles. It then takes the right factor a narrow panel
// at a time, so that neither that nor the product leaves the cache, and no transformed weight is kept.
#include <algorithm>
#include <utility>
#include <vector>

#include "buffer.h"
#include "convolution.h"
#include "panels.h"
#include "sharing.h"
#include "toom_cook.h"

namespace mabn::cpu {
namespace {

constexpr int64_t kFiltersAtOnce = 96;

// One matrix for each point of a tile.
template <class A>
struct Stack {
  A* data;
  int64_t point_stride, row_stride;

  MABN_INLINE A* at(int point, int64_t row) const { return data + point * point_stride + row * row_stride; }

  MABN_INLINE void store(int point, int64_t row, int64_t column, Lanes<A> v) const {
    A* to = at(point, row) + column;
    store_in_run(to, v, to + kPanel<A>);
  }
};

// Owns the memory of one thread's stacks.
template <class A>
class Scratch {
 public:
  Stack<A> stack(int points, int64_t rows, int64_t row_stride) {
    // An odd number of cache lines keeps the matrices out of each other's cache sets.
    const int64_t lines = (rows * row_stride / kLine + 1) | 1;
    return {buffers_.emplace_back(points * lines * kLine).data(), lines * kLine, row_stride};
  }

  static constexpr int kLine = Buffer<A>::kLine;

 private:
  std::vector<Buffer<A>> buffers_;
};

// A block's tiles and a panel's first channel.
struct Item {
  int64_t block, first_tile, tiles, channel;
};

template <class A, int M>
struct Winograd {
  using V = Lanes<A>;
  static constexpr int kSide = M + 2, kPoints = kSide * kSide, kWidth = kPanel<A>;
  static constexpr auto& kMatrices = kToomCook<M>;

  const Tiling shape;
  const int64_t down = shape.tiles_down(), across = shape.tiles_across();
  const int64_t tiles = shape.tiles(), blocks = shape.blocks(), longest = (tiles + blocks - 1) / blocks;

  Item item(int64_t index, int64_t channels) const {
    const int64_t block = index / (channels / kWidth), channel = index % (channels / kWidth) * kWidth;
    const int64_t first = tiles * block / blocks;
    return {block, first, tiles * (block + 1) / blocks - first, channel};
  }

  // The square of pixels centred on a tile. Those outside the image point to `outside`.
  template <int Side, class T>
  MABN_INLINE auto pixels(T* images, int64_t channels, int64_t tile, T* outside) const {
    const int64_t image = tile / (down * across), margin = (Side - M) / 2;
    const int64_t top = tile / across % down * M - margin, left = tile % across * M - margin;
    std::array<std::array<T*, Side>, Side> square;
    for (int64_t row = top; row < top + Side; ++row)
      for (int64_t column = left; column < left + Side; ++column) {
        const bool inside = row >= 0 && row < shape.height && column >= 0 && column < shape.width;
        square[row - top][column - left] =
            inside ? images + ((image * shape.height + row) * shape.width + column) * channels : outside;
      }
    return square;
  }

  // Row t of `to` gets the item's tile t, for `count` of the channels.
  template <auto L>
  void transform_tiles(const A* images, int64_t channels, int64_t count, Item item, const Stack<A> to) const {
    const std::vector<A> zeros(count);
    for (int64_t t = 0; t < item.tiles; ++t) {
      const auto square = pixels<L.columns>(images, channels, item.first_tile + t, zeros.data());
      for (int64_t c = 0; c < count; c += kLanes<A>)
        sandwich<L>(
            [&](int i, int j) MABN_ALWAYS {
              __builtin_prefetch(square[i][j] + c + M * channels);  // the next tile
              return load_raw<V>(square[i][j] + c);
            },
            [&](int i, int j, V v) MABN_ALWAYS { to.store(i * kSide + j, t, c, v); });
    }
  }

  // Row c of `to` gets the filters from input c to the item's outputs.
  void transform_filters(const Weight w, bool flipped, Item item, const Stack<A> to) const {
    const A* weight = static_cast<const A*>(w.data) + item.channel * w.output_stride;
    for (int64_t first = 0; first < shape.inputs; first += kChannelStep) {
      V taps[3][3][kChannelStep][2];
      for (int i = 0; i < 3; ++i)
        for (int j = 0; j < 3; ++j)
          gather<A, true>(weight + i * w.row_stride + j * w.column_stride + first * w.input_stride, w.input_stride,
                          w.output_stride, flipped ? taps[2 - i][2 - j] : taps[i][j]);
      for (int c = 0; c < kChannelStep; ++c)
        for (int half = 0; half < 2; ++half)
          sandwich<kMatrices.filters>([&](int i, int j) MABN_ALWAYS { return taps[i][j][c][half]; },
                                      [&](int i, int j, V v) MABN_ALWAYS {
                                        to.store(i * kSide + j, first + c, half * kLanes<A>, v);
                                      });
    }
  }

  // Takes one row of the products back by L, and stores entry (i, j) at to[i][j]. The next row's lie `step` further.
  template <auto L>
  static void transform_back(const Stack<A> products, int64_t row, const auto& to, int64_t step) {
    for (int lane = 0; lane < kWidth; lane += kLanes<A>)
      sandwich<L.transposed()>(
          [&](int i, int j) MABN_ALWAYS { return load_raw<V>(products.at(i * kSide + j, row) + lane); },
          [&](int i, int j, V v) MABN_ALWAYS { store_in_run(to[i][j] + lane, v, to[i][j] + lane + step); });
  }

  void compute(const Convolve& job, const auto& for_each) const {
    Scratch<A> scratch;
    const Stack<A> left = scratch.stack(kPoints, longest, shape.inputs);
    const Stack<A> right = scratch.stack(kPoints, shape.inputs, kWidth);
    const Stack<A> products = scratch.stack(kPoints, longest, kWidth);
    const A* x = static_cast<const A*>(job.x);
    A *y = static_cast<A*>(job.y), discarded[kWidth];
    int64_t held = -1;  // the block in `left`
    for_each([&](int64_t index) {
      const Item at = item(index, shape.outputs);
      if (std::exchange(held, at.block) != at.block)
        transform_tiles<kMatrices.inputs>(x, shape.inputs, shape.inputs, at, left);
      transform_filters(job.weight, job.flipped, at, right);
      for (int p = 0; p < kPoints; ++p)
        multiply(left.at(p, 0), left.row_stride, 1, right.at(p, 0), products.at(p, 0), at.tiles, shape.inputs);
      for (int64_t t = 0; t < at.tiles; ++t) {
        const auto square = pixels<M>(y + at.channel, shape.outputs, at.first_tile + t, discarded);
        transform_back<kMatrices.outputs>(products, t, square, M * shape.outputs);
      }
    });
  }

  void compute(const Correlate& job, const auto& for_each) const {
    Scratch<A> scratch;
    const Stack<A> left = scratch.stack(kPoints, longest, shape.outputs + scratch.kLine);  // read down its columns
    const Stack<A> right = scratch.stack(kPoints, longest, kWidth);
    const Stack<A> products = scratch.stack(kPoints, kFiltersAtOnce, kWidth);
    const A *x = static_cast<const A*>(job.x), *dy = static_cast<const A*>(job.dy);
    int64_t held = -1;  // the block in `left`
    for_each([&](int64_t index) {
      const Item at = item(index, shape.inputs);
      if (std::exchange(held, at.block) != at.block)
        transform_tiles<kMatrices.outputs>(dy, shape.outputs, shape.outputs, at, left);
      transform_tiles<kMatrices.inputs>(x + at.channel, shape.inputs, kWidth, at, right);
      A* share = static_cast<A*>(job.shares) + at.block * shape.outputs * 9 * shape.inputs + at.channel;
      for (int64_t first = 0; first < shape.outputs; first += kFiltersAtOnce) {
        const int64_t rows = std::min(kFiltersAtOnce, shape.outputs - first);
        for (int p = 0; p < kPoints; ++p)
          multiply(left.at(p, 0) + first, 1, left.row_stride, right.at(p, 0), products.at(p, 0), rows, at.tiles);
        for (int64_t k = 0; k < rows; ++k) {
          A* taps[3][3];
          for (int tap = 0; tap < 9; ++tap) taps[tap / 3][tap % 3] = share + ((first + k) * 9 + tap) * shape.inputs;
          transform_back<kMatrices.filters>(products, k, taps, 9 * shape.inputs);
        }
      }
    });
  }
};

// `channels` are those that panels divide.
template <class A, class Job>
void launch(const Job& job, int64_t channels) {
  const Tiling& shape = job.shape;
  share_out(shape.blocks() * channels / kPanel<A>, [&](const auto& for_each) {
    if (shape.tile == 3) Winograd<A, 3>{shape}.compute(job, for_each);
    else Winograd<A, 4>{shape}.compute(job, for_each);
  });
}

}  // namespace

void run(const Convolve& job) {
  job.shape.is_double ? launch<double>(job, job.shape.outputs) : launch<float>(job, job.shape.outputs);
}

void run(const Correlate& job) {
  job.shape.is_double ? launch<double>(job, job.shape.inputs) : launch<float>(job, job.shape.inputs);
}

}  // namespace mabn::cpu
