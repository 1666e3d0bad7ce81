// Between its transforms, Winograd's algorithm is one matrix product for each point of a tile:
//
//   convolve:   [tiles, inputs] x [inputs, outputs]      correlate:   [outputs, tiles] x [tiles, inputs]
//
// A thread transforms the left factor for a block of tiles. It then takes the right factor a narrow panel
// at a time, so that neither that nor the product leaves the cache, and no transformed weight is kept.
#include <algorithm>
#include <utility>
#include <vector>

#include "sharing.h"
#include "toom_cook.h"
#include "writer.h"

namespace mabn::cpu {
namespace {

constexpr int64_t kBlockTiles = 96;  // enough to repay transforming the weight, few enough to stay in the cache
constexpr int64_t kFiltersAtOnce = 96, kTilesAtOnce = 8;

struct Tiling {
  int64_t images, height, width, inputs, outputs, tile;

  Tiling(const Images& x, const Images& y, int64_t tile)
      : images(x.count), height(x.height), width(x.width), inputs(x.channels), outputs(y.channels), tile(tile) {}

  int64_t tiles_down() const { return divide_up(height, tile); }
  int64_t tiles_across() const { return divide_up(width, tile); }
  int64_t tiles() const { return images * tiles_down() * tiles_across(); }
  int64_t blocks() const { return divide_up(tiles(), kBlockTiles); }
};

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
  template <int Side>
  MABN_INLINE auto pixels(const A* images, int64_t channels, int64_t tile, const A* outside) const {
    const int64_t image = tile / (down * across), margin = (Side - M) / 2;
    const int64_t top = tile / across % down * M - margin, left = tile % across * M - margin;
    std::array<std::array<const A*, Side>, Side> square;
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

  // Takes one row of the products back by L, and hands over each vector of entry (i, j).
  template <auto L>
  static MABN_INLINE void transform_back(const Stack<A> products, int64_t row, const auto& store) {
    for (int lane = 0; lane < kWidth; lane += kLanes<A>)
      sandwich<L.transposed()>([&](int i, int j)
                                   MABN_ALWAYS { return load_raw<V>(products.at(i * kSide + j, row) + lane); },
                               [&](int i, int j, V v) MABN_ALWAYS { store(i, j, lane, v); });
  }

  // Tiles that lie side by side go out together, as runs of pixels.
  void write_tiles(const Writer<A>& writer, const Stack<A> products, Item at) const {
    alignas(kCacheLine) A rows[M][kTilesAtOnce * M][kWidth];
    for (int64_t first = 0, count; first < at.tiles; first += count) {
      const int64_t tile = at.first_tile + first, top = tile / across % down * M, left = tile % across * M;
      count = std::min({kTilesAtOnce, across - tile % across, at.tiles - first});
      Patch patch{tile / (down * across), 0, std::min(count * M, shape.width - left), 1, at.channel, kWidth};
      for (int64_t t = 0; t < count; ++t)
        transform_back<kMatrices.outputs>(products, first + t, [&](int i, int j, int lane, V v) MABN_ALWAYS {
          store_raw(&rows[i][t * M + j][lane], v, false);
        });
      for (int64_t i = 0; i < std::min<int64_t>(M, shape.height - top); ++i) {
        patch.pixel = (top + i) * shape.width + left;
        writer.write(rows[i][0], kWidth, patch);
      }
    }
  }

  void compute(const auto& for_each, const Convolution& job, const Writer<A>& writer) const {
    Scratch<A> scratch;
    const Stack<A> left = scratch.stack(kPoints, longest, shape.inputs);
    const Stack<A> right = scratch.stack(kPoints, shape.inputs, kWidth);
    const Stack<A> products = scratch.stack(kPoints, longest, kWidth);
    const A* x = static_cast<const A*>(job.x.data);
    int64_t held = -1;  // the block in `left`
    for_each([&](int64_t index) {
      const Item at = item(index, shape.outputs);
      if (std::exchange(held, at.block) != at.block)
        transform_tiles<kMatrices.inputs>(x, shape.inputs, shape.inputs, at, left);
      transform_filters(job.weight, job.transposed, at, right);
      for (int p = 0; p < kPoints; ++p)
        multiply(left.at(p, 0), left.row_stride, 1, right.at(p, 0), products.at(p, 0), at.tiles, shape.inputs);
      write_tiles(writer, products, at);
    });
  }

  void compute(const auto& for_each, const Correlation& job) const {
    Scratch<A> scratch;
    const Stack<A> left = scratch.stack(kPoints, longest, shape.outputs + scratch.kLine);  // read down its columns
    const Stack<A> right = scratch.stack(kPoints, longest, kWidth);
    const Stack<A> products = scratch.stack(kPoints, kFiltersAtOnce, kWidth);
    const A *x = static_cast<const A*>(job.x.data), *dy = static_cast<const A*>(job.dy.data);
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
        for (int64_t k = 0; k < rows; ++k)
          transform_back<kMatrices.filters>(products, k, [&](int i, int j, int lane, V v) MABN_ALWAYS {
            A* tap = share + ((first + k) * 9 + 3 * i + j) * shape.inputs + lane;
            store_in_run(tap, v, tap + 9 * shape.inputs);
          });
      }
    });
  }
};

// `channels` are those that panels divide.
template <class A>
void launch(const Tiling shape, int64_t channels, const auto&... job) {
  share_out(shape.blocks() * channels / kPanel<A>, [&](const auto& for_each) {
    if (shape.tile == 3) Winograd<A, 3>{shape}.compute(for_each, job...);
    else Winograd<A, 4>{shape}.compute(for_each, job...);
  });
}

}  // namespace

void run_winograd(const Convolution& job, int64_t tile) {
  const Tiling shape(job.x, job.y, tile);
  if (job.finish.mask && kPanel<double> % 8) throw std::invalid_argument("two threads would share a byte of the mask");
  if (job.is_double) launch<double>(shape, shape.outputs, job, Writer<double>(job));
  else launch<float>(shape, shape.outputs, job, Writer<float>(job));
}

int64_t winograd_shares(const Correlation& job, int64_t tile) { return Tiling(job.x, job.dy, tile).blocks(); }

void run_winograd(const Correlation& job, int64_t tile) {
  const Tiling shape(job.x, job.dy, tile);
  job.is_double ? launch<double>(shape, shape.inputs, job) : launch<float>(shape, shape.inputs, job);
}

}  // namespace mabn::cpu
