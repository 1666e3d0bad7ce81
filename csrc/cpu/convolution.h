// What the convolution kernels are asked to do, in fp32 or fp64.
//
// Each result comes from one thread in a fixed order, so the number of threads changes nothing.
#pragma once

#include <array>
#include <cstdint>

#include "../common/problem.h"

namespace mabn::cpu {

constexpr int64_t divide_up(int64_t count, int64_t size) { return (count + size - 1) / size; }

// A dense batch, in either layout.
struct Images {
  void* data;
  int64_t count, channels, height, width;
  bool channels_last;

  int64_t pixels() const { return height * width; }
  int64_t offset(int64_t image, int64_t pixel, int64_t channel) const {
    return channels_last ? (image * pixels() + pixel) * channels + channel
                         : (image * channels + channel) * pixels() + pixel;
  }
};

// Outputs come in strips of 256 bytes.
template <class A>
constexpr int kStrip = 256 / sizeof(A);

// For the direct kernel it may be packed, as [strips, rows, columns, inputs, strip], and is then read in place.
struct Weight {
  void* data;
  int64_t output_stride, input_stride, row_stride, column_stride;
  int64_t strip_stride = 0;  // if it is packed

  template <class A>
  const A* at(int64_t output) const {
    const int64_t strip = strip_stride ? output / kStrip<A> : 0;
    return static_cast<const A*>(data) + strip * strip_stride + (output - strip * kStrip<A>) * output_stride;
  }
};

struct Axis {
  int64_t taps, stride, padding;
};

// Some channels of some pixels of one image. Only channels last may have a step.
struct Patch {
  int64_t image, pixel, pixels, step, channel, channels;
};

// Tensors in y's layout that a kernel should fetch as it multiplies, or null.
using Touched = std::array<const void*, 3>;

constexpr int64_t kSinkChannels = 16;  // whole vectors, and whole cache lines

// Takes a kernel's sums in place of y. Shares are as in moments.h, and a strided transpose opens several rounds.
struct Sink {
  virtual void open(int64_t shares) = 0;
  virtual void take(const void* rows, int64_t row_stride, const Patch& patch, int64_t share) = 0;
  virtual void close() = 0;
  Touched touched;
};

// What a kernel does to its sums as it writes them, so that batch norm needs no pass of its own:
//
//   y = activation(weight[d] * (sum + offset - mean[d]) / sqrt(var[d] + eps) + bias[d] + residual)
struct Finish {
  Table offset;
  Normaliser norm;  // without `var` there is no norm
  Table bias;
  const int64_t* domain;
  int64_t domains;
  const void* residual;  // in y's layout
  Activation activation;
  void* sums;     // For a backward pass, and only channels last: sum + offset,
  uint8_t* mask;  // and the activation's bits as in problem.h
  void* moments;  // [2, images, channels]: the mean and the biased variance of sum + offset
  Sink* sink;     // in place of all that
};

// Whatever lies outside x counts as zero.
struct Convolution {
  bool is_double;
  bool transposed;  // x is the gradient of a convolution's result, and y that of its input
  Images x, y;
  Weight weight;
  Axis down, across;
  Finish finish;
};

// The weight's gradient. Its shares are yet to be added up.
struct Correlation {
  bool is_double;
  Images x, dy;
  Axis down, across;
  void* shares;
};

// ---- direct.cpp: one group. x is channels last, unless the convolution is pointwise or a stem.
// So is the y of a strided transpose.

inline bool is_pointwise(Axis a) { return a.taps == 1 && a.stride == 1 && a.padding == 0; }

constexpr int64_t kStemChannels = 16;

// Too few channels to take a tap at a time, and no tap outside x.
inline bool is_stem(const Convolution& job) {
  return job.x.channels < kStemChannels && !job.transposed && job.down.padding == 0 && job.across.padding == 0;
}

void run_direct(const Convolution& job);

// ---- grouped.cpp: groups of 1, 4 or 8 inputs, and as many outputs

void run_grouped(const Convolution& job, int64_t group);

int64_t depthwise_shares(const Correlation& job);  // each [rows, columns, channels]

void run_depthwise(const Correlation& job);

// ---- winograd.cpp: one group, 3 x 3 taps, stride 1 and padding 1. x and dy are channels last

constexpr int64_t kChannelStep = 32;  // channels come in multiples of this

int64_t winograd_shares(const Correlation& job, int64_t tile);  // each [outputs, 3, 3, inputs]

void run_winograd(const Convolution& job, int64_t tile);  // a tile has 3 or 4 outputs a side
void run_winograd(const Correlation& job, int64_t tile);

// ---- pooling.cpp: channels last

struct Pooling {
  bool is_double;
  Images x, y;
  Axis down, across;
  void* indices;  // or null: each maximum's pixel, as an integer as wide as y's values
};

void run(const Pooling& job);

// ---- layout.cpp: [matrices, rows, columns] to [matrices, columns, rows]

struct Transpose {
  bool is_double;
  int64_t matrices, rows, columns;
  const void* from;
  void* to;
};

void run(const Transpose& job);

}  // namespace mabn::cpu
