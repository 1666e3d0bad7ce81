// What the convolution kernels are asked to do, in fp32 or fp64.
//
// Activations are dense [images, height, width, channels]. Each result comes from one thread in a fixed
// order, so the number of threads changes nothing.
#pragma once

#include <cstdint>

namespace mabn::cpu {

constexpr int64_t kChannelStep = 32;  // channels come in multiples of this

struct Weight {
  const void* data;
  int64_t output_stride, input_stride, row_stride, column_stride;
};

// ---- winograd.cpp: 3 x 3 taps, stride 1 and padding 1

constexpr int64_t kBlockTiles = 96;  // enough to repay transforming the weight, few enough to stay in the cache

struct Tiling {
  bool is_double;
  int64_t images, height, width, inputs, outputs;
  int64_t tile;  // 3 or 4 outputs a side

  int64_t tiles_down() const { return (height + tile - 1) / tile; }
  int64_t tiles_across() const { return (width + tile - 1) / tile; }
  int64_t tiles() const { return images * tiles_down() * tiles_across(); }
  int64_t blocks() const { return (tiles() + kBlockTiles - 1) / kBlockTiles; }
};

struct Convolve {
  Tiling shape;
  const void* x;
  Weight weight;
  bool flipped;  // turn each filter by half a turn
  void* y;
};

// The weight's gradient, as each block's share: [blocks, outputs, 3, 3, inputs].
struct Correlate {
  Tiling shape;
  const void *x, *dy;
  void* shares;
};

void run(const Convolve& job);
void run(const Correlate& job);

// ---- sparse.cpp: any taps, stride and padding

constexpr int64_t kFewestChannels = 64;  // of inputs and of outputs

struct ConvolveSparse {
  struct Axis {
    int64_t input, output, taps, stride, padding;
  };

  bool is_double, transposed;
  int64_t images, inputs, outputs;
  Axis down, across;
  const void* x;
  Weight weight;
  void* y;
};

void run(const ConvolveSparse& job);

// ---- layout.cpp: [matrices, rows, columns] to [matrices, columns, rows]

struct Transpose {
  bool is_double;
  int64_t matrices, rows, columns;
  const void* from;
  void* to;
};

void run(const Transpose& job);

}  // namespace mabn::cpu
