// 3 x 3 convolutions of stride 1 and padding 1, in fp32 or fp64, by Winograd's minimal filtering.
//
// Activations are dense [images, height, width, channels], and channels come in multiples of kChannelStep.
#pragma once

#include <cstdint>

namespace mabn::cpu {

constexpr int64_t kChannelStep = 32;
constexpr int64_t kBlockTiles = 96;  // enough to repay transforming the weight, few enough to stay in the cache

struct Convolution {
  bool is_double;
  int64_t images, height, width, inputs, outputs;
  int64_t tile;  // 3 or 4 outputs a side

  int64_t tiles_down() const { return (height + tile - 1) / tile; }
  int64_t tiles_across() const { return (width + tile - 1) / tile; }
  int64_t tiles() const { return images * tiles_down() * tiles_across(); }
  int64_t blocks() const { return (tiles() + kBlockTiles - 1) / kBlockTiles; }
};

struct Convolve {
  Convolution shape;
  const void *x, *weight;
  int64_t output_stride, input_stride, row_stride, column_stride;  // of the weight
  bool flipped;                                                    // turn each filter by half a turn
  void* y;
};

// The weight's gradient, as each block's share: [blocks, outputs, 3, 3, inputs].
struct Correlate {
  Convolution shape;
  const void *x, *dy;
  void* shares;
};

void run(const Convolve& job);
void run(const Correlate& job);

}  // namespace mabn::cpu
