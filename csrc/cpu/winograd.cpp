// Between its transforms, Winograd's algorithm is one matrix product for each point of a tile:
//
//   convolve:   [tiles, inputs] x [inputs, outputs]      correlate:   [outputs, tiles] x [tiles, inputs]
//
// A thread transforms the left factor for a block of tiles. It then takes the right factor a narrow panel
// at a time, so that neither that nor the product leaves the cache, and no transformed weight is kept.
//
// A result that the tile's rounding error may have spoilt (rounding.h) is worked out again as a plain sum.
#include <algorithm>
#include <numeric>
#include <utility>
#include <vector>

#include "rounding.h"
#include "sharing.h"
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

// The filters as they are, for plain sums. Those are rare, so a thread copies a vector of outputs' only on demand.
template <class A>
class PlainFilters {
 public:
  explicit PlainFilters(const Convolution& job) : job_(job), copies_(9 * job.x.channels * kPanel<A>) {}

  // [9, inputs]
  const Lanes<A>* to_outputs(int64_t first) {
    const Weight w = job_.weight;
    const int64_t half = first / kLanes<A> % 2, inputs = job_.x.channels;
    Lanes<A>* copy = reinterpret_cast<Lanes<A>*>(copies_.data()) + half * 9 * inputs;
    if (std::exchange(held_[half], first) == first) return copy;
    for (int64_t input = 0; input < inputs; input += kChannelStep)
      for (int tap = 0; tap < 9; ++tap) {
        const A* from = static_cast<const A*>(w.data) + first * w.output_stride + input * w.input_stride;
        Lanes<A>* to = copy + (job_.transposed ? 8 - tap : tap) * inputs + input;
        gather(from + tap / 3 * w.row_stride + tap % 3 * w.column_stride, w.input_stride, w.output_stride,
               *reinterpret_cast<Lanes<A>(*)[kChannelStep][1]>(to));
      }
    return copy;
  }

 private:
  const Convolution& job_;
  const Buffer<A> copies_;
  int64_t held_[2] = {-1, -1};  // for each half of a panel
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
  const std::vector<A> zeros = std::vector<A>(std::max(shape.inputs, shape.outputs));
  const int64_t down = shape.tiles_down(), across = shape.tiles_across();
  const int64_t tiles = shape.tiles(), blocks = shape.blocks(), longest = (tiles + blocks - 1) / blocks;

  Item item(int64_t index, int64_t channels) const {
    const int64_t block = index / (channels / kWidth), channel = index % (channels / kWidth) * kWidth;
    const int64_t first = tiles * block / blocks;
    return {block, first, tiles * (block + 1) / blocks - first, channel};
  }

  // The square of pixels centred on a tile. Those outside the image point to `zeros`.
  template <int Side>
  MABN_INLINE auto pixels(const A* images, int64_t channels, int64_t tile) const {
    const int64_t image = tile / (down * across), margin = (Side - M) / 2;
    const int64_t top = tile / across % down * M - margin, left = tile % across * M - margin;
    std::array<std::array<const A*, Side>, Side> square;
    for (int64_t row = top; row < top + Side; ++row)
      for (int64_t column = left; column < left + Side; ++column) {
        const bool inside = row >= 0 && row < shape.height && column >= 0 && column < shape.width;
        square[row - top][column - left] =
            inside ? images + ((image * shape.height + row) * shape.width + column) * channels : zeros.data();
      }
    return square;
  }

  // Row t of `to` gets the item's tile t, for `count` of the channels.
  template <auto L>
  void transform_tiles(const A* images, int64_t channels, int64_t count, Item item, const Stack<A> to) const {
    for (int64_t t = 0; t < item.tiles; ++t) {
      const auto square = pixels<L.columns>(images, channels, item.first_tile + t);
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

  // Takes a vector of one row of the products back by L, and hands over each entry (i, j). Gives their terms' bound.
  template <auto L>
  static MABN_INLINE V transform_back(const Stack<A> products, int64_t row, int lane, const auto& store) {
    const auto product = [&](int i, int j)
                             MABN_ALWAYS { return load_raw<V>(products.at(i * kSide + j, row) + lane); };
    unrolled<kPoints>([&](int p) MABN_ALWAYS { __builtin_prefetch(products.at(p, row + 1) + lane); });
    sandwich<L.transposed()>(product, store);
    return bound_on_terms<L.transposed()>(product);
  }

  bool is_zero(const A* pixel) const {
    for (int64_t c = 0; c < shape.inputs; c += kLanes<A>)
      if (to_bits<kLanes<A>>(load_raw<V>(pixel + c) != 0)) return false;
    return true;
  }

  // Replaces a tile's spoilt outputs by plain sums, for the vector of channels from `channel` on, at `outputs`.
  [[gnu::noinline]] void mend_outputs(const Convolution& job, PlainFilters<A>& filters, int64_t tile, int64_t channel,
                                      const TileRounding<A, M> rounding, A* outputs) const {
    const auto x = pixels<kSide>(static_cast<const A*>(job.x.data), shape.inputs, tile);
    const bool skips_zeros = rounding.has_finite_inputs();
    for (int i = 0; i < M; ++i)
      for (int j = 0; j < M; ++j) {
        A* output = outputs + (i * kTilesAtOnce * M + j) * kWidth;
        if (x[i + 1][j + 1] == zeros.data() || !rounding.spoils(load_raw<V>(output))) continue;
        V sums[8] = {};
        for (int tap = 0; tap < 9; ++tap) {
          const A* pixel = x[i + tap / 3][j + tap % 3];
          if (skips_zeros ? is_zero(pixel) : job.transposed && pixel == zeros.data()) continue;  // dy has no padding
          const V* w = filters.to_outputs(channel) + tap * shape.inputs;
          for (int64_t c = 0; c < shape.inputs; c += 8)
            unrolled<8>([&](int n) MABN_ALWAYS { sums[n] += pixel[c + n] * w[c + n]; });
        }
        store_raw(output, std::accumulate(sums, sums + 8, V{}), false);
      }
  }

  // Replaces a block's share of one output's filters by plain sums, for a vector of inputs from `input` on.
  [[gnu::noinline]] void mend_filters(const Correlation& job, Item at, int64_t output, int64_t input, bool skips_zeros,
                                      A* filters) const {
    const A *x = static_cast<const A*>(job.x.data) + input, *dy = static_cast<const A*>(job.dy.data) + output;
    V sums[9] = {};
    for (int64_t tile = at.first_tile; tile < at.first_tile + at.tiles; ++tile) {
      const int64_t image = tile / (down * across), top = tile / across % down * M, left = tile % across * M;
      for (int64_t row = top; row < std::min(top + M, shape.height); ++row)
        for (int64_t column = left; column < std::min(left + M, shape.width); ++column) {
          const int64_t pixel = (image * shape.height + row) * shape.width + column;
          const A slope = dy[pixel * shape.outputs];
          if (skips_zeros && slope == 0) continue;
          const bool has_row[] = {row > 0, true, row + 1 < shape.height};
          const bool has_column[] = {column > 0, true, column + 1 < shape.width};
          unrolled<9>([&](int tap) MABN_ALWAYS {
            const int64_t beside = pixel + (tap / 3 - 1) * shape.width + tap % 3 - 1;
            const bool is_inside = has_row[tap / 3] && has_column[tap % 3];
            sums[tap] += slope * (is_inside ? load_raw<V>(x + beside * shape.inputs) : V{});
          });
        }
    }
    for (int tap = 0; tap < 9; ++tap) store_raw(filters + tap * shape.inputs, sums[tap], false);
  }

  // Tiles that lie side by side go out together, as runs of pixels.
  void write_tiles(const Convolution& job, Writer<A>& writer, PlainFilters<A>& filters, const Stack<A> products,
                   Item at) const {
    Progress progress{at.block};
    alignas(kCacheLine) A rows[M][kTilesAtOnce * M][kWidth];
    for (int64_t first = 0, count; first < at.tiles; first += count) {
      const int64_t tile = at.first_tile + first, top = tile / across % down * M, left = tile % across * M;
      count = std::min({kTilesAtOnce, across - tile % across, at.tiles - first});
      Patch patch{tile / (down * across), 0, std::min(count * M, shape.width - left), 1, at.channel, kWidth};
      for (int64_t t = 0; t < count; ++t)
        for (int lane = 0; lane < kWidth; lane += kLanes<A>) {
          V outputs[M][M];
          for (int i = 0; i < M; ++i)
            writer.prefetch(patch.image, (top + i) * shape.width + left + t * M, M, at.channel + lane);
          const auto store = [&](int i, int j, V v) MABN_ALWAYS {
            store_raw(&rows[i][t * M + j][lane], outputs[i][j] = v, false);
          };
          const V bound = transform_back<kMatrices.outputs>(products, first + t, lane, store);
          const TileRounding<A, M> rounding(bound, outputs, shape.height - top, patch.pixels - t * M);
          if (rounding.may_spoil_any()) [[unlikely]]
            mend_outputs(job, filters, tile + t, at.channel + lane, rounding, &rows[0][t * M][lane]);
        }
      for (int64_t i = 0; i < std::min<int64_t>(M, shape.height - top); ++i) {
        patch.pixel = (top + i) * shape.width + left;
        writer.write(rows[i][0], kWidth, patch, progress);
      }
    }
  }

  void compute(const auto& for_each, const Convolution& job, Writer<A>& writer) const {
    Scratch<A> scratch;
    const Stack<A> left = scratch.stack(kPoints, longest, shape.inputs);
    const Stack<A> right = scratch.stack(kPoints, shape.inputs, kWidth);
    const Stack<A> products = scratch.stack(kPoints, longest, kWidth);
    PlainFilters<A> plain(job);
    const A* x = static_cast<const A*>(job.x.data);
    int64_t held = -1;  // the block in `left`
    for_each([&](int64_t index) {
      const Item at = item(index, shape.outputs);
      if (std::exchange(held, at.block) != at.block)
        transform_tiles<kMatrices.inputs>(x, shape.inputs, shape.inputs, at, left);
      transform_filters(job.weight, job.transposed, at, right);
      for (int p = 0; p < kPoints; ++p)
        multiply(left.at(p, 0), left.row_stride, 1, right.at(p, 0), products.at(p, 0), at.tiles, shape.inputs);
      write_tiles(job, writer, plain, products, at);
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
          for (int lane = 0; lane < kWidth; lane += kLanes<A>) {
            A* filters = share + (first + k) * 9 * shape.inputs + lane;
            V taps[9];
            const V bound = transform_back<kMatrices.filters>(products, k, lane, [&](int i, int j, V v) MABN_ALWAYS {
              A* tap = filters + (3 * i + j) * shape.inputs;
              store_in_run(tap, taps[3 * i + j] = v, tap + 9 * shape.inputs);
            });
            if (are_filters_spoilt<A>(bound, taps)) [[unlikely]]
              mend_filters(job, at, first + k, at.channel + lane, is_finite<A>(bound), filters);
          }
      }
    });
  }
};

// `channels` are those that panels divide.
template <class A>
void launch(const Tiling shape, int64_t channels, auto&... job) {
  share_out(shape.blocks() * channels / kPanel<A>, [&](const auto& for_each) {
    if (shape.tile == 3) Winograd<A, 3>{shape}.compute(for_each, job...);
    else Winograd<A, 4>{shape}.compute(for_each, job...);
  });
}

template <class A>
void convolve(const Tiling shape, const Convolution& job) {
  Writer<A> writer(job, shape.blocks());
  launch<A>(shape, shape.outputs, job, writer);
  writer.close();
}

}  // namespace

void run_winograd(const Convolution& job, int64_t tile) {
  const Tiling shape(job.x, job.y, tile);
  if (job.finish.mask && kPanel<double> % 8) throw std::invalid_argument("two threads would share a byte of the mask");
  job.is_double ? convolve<double>(shape, job) : convolve<float>(shape, job);
}

int64_t winograd_shares(const Correlation& job, int64_t tile) { return Tiling(job.x, job.dy, tile).blocks(); }

void run_winograd(const Correlation& job, int64_t tile) {
  const Tiling shape(job.x, job.dy, tile);
  job.is_double ? launch<double>(shape, shape.inputs, job) : launch<float>(shape, shape.inputs, job);
}

}  // namespace mabn::cpu
