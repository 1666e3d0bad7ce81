// What each kernel is asked to do, in plain types shared by host and device.
//
// Activations are [images, channels, positions] and dense, all in one layout and one dtype. They
// are read as lines: one channel of one image, or with channels last, one position of one image.
// Tables and sums are fp32, or fp64 beside fp64 activations. A null pointer marks an input that is
// absent (zero, or for a mask, all ones) or an output that is not wanted.
#pragma once

#include <cstdint>

#include "activations.h"

namespace mabn {

enum class Dtype { Float32, Float64, BFloat16, Float16 };

struct Problem {
  Dtype dtype;
  int64_t images, channels, positions, domains;
  bool channels_last;
  const int64_t* domain;  // [images]; null puts every image in domain 0

  MABN_INLINE int64_t lines_per_image() const { return channels_last ? positions : channels; }
  MABN_INLINE int64_t line_length() const { return channels_last ? channels : positions; }
  // A mask holds element i of a line in bit i % 8 of byte i / 8. Lines start on a byte, so
  // that no two threads share one. Padding bits are unspecified.
  MABN_INLINE int64_t mask_bytes_per_line() const { return (line_length() + 7) / 8; }
};

// [domains, channels]. A stride of 0 shares one row among all domains.
struct Table {
  const void* data;
  int64_t stride;

  template <class A>
  MABN_INLINE A at(int64_t domain, int64_t channel) const {
    return data ? static_cast<const A*>(data)[domain * stride + channel] : A(0);
  }
};

struct Normaliser {
  Table mean, var, weight;
  double eps;
};

struct Forward {
  Problem problem;
  Normaliser norm;
  Table bias;
  const void *x, *residual;
  Activation activation;
  void* y;
  uint8_t* mask;  // of a piecewise-linear activation
};

// Where the activation's derivative comes from: the forward's mask or, if gated, its x, bias and residual.
struct Derivative {
  Activation activation;
  const uint8_t* mask;
  Table bias;
  const void* residual;
};

struct Backward {
  Problem problem;
  Normaliser norm;
  Table p, q, share;  // with `share`, p and q count -weight * s * share times
  const void *dy, *x;
  Derivative derivative;
  void *dx, *dresidual;
  void *dweight, *dbias;  // dense [domains, channels]; both or neither
};

struct DoubleBackward {
  Problem problem;
  Normaliser norm;
  Table p, q;
  const void *dy, *x, *u, *v;
  Derivative derivative;
  void *d_dy, *d_x, *d_residual;  // only a gated activation has d_residual and d_bias
  void *d_weight, *d_bias;        // dense [domains, channels]
};

// A layer's running statistics, which follow those of one domain with at least two values.
struct Running {
  void *mean, *var;  // dense [channels]
  int64_t* batches;  // all three or none
  double momentum;
};

struct Statistics {
  Problem problem;
  const void* x;
  void *mean, *var, *share;  // dense [domains, channels]; 0, 0 and 1 for a domain with no image
  Running running;
};

// As in mabn_fast/kernels/blend.py, whose schema has the same names. Every tensor is dense.
struct Blend {
  static constexpr int kFindings = 8, kRank = 16;

  bool is_double;
  int64_t domains, images, channels, rank;  // images of each domain
  const void *mean, *var, *origin, *variance, *between, *distinct, *before;
  const void *gamma, *beta, *centre, *centre_var;
  const void *down, *up, *coefficients, *log_threshold;  // all or none
  int64_t seen;
  double eps, depth, pace, heed;
  void *moments, *summary, *new_gamma, *new_beta;
  // Only for the backward pass:
  int64_t positions;
  const void *d_moments, *d_gamma, *d_beta;
  void *scratch, *pulls, *d_learned;  // the last has, for each domain, the four learned tensors' gradients in turn
  const int64_t* ends;  // of each domain's images, if their numbers differ. `images` then counts them all

  MABN_INLINE int64_t learned_size() const { return 4 * channels * rank + 2 * kFindings + 1; }
};

}  // namespace mabn
