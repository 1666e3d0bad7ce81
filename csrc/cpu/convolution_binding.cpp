// Registers the kernels of convolution.h. Their schemas are in mabn_fast/kernels/convolution.py.
#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>

#include <algorithm>
#include <vector>

#include "convolution.h"

namespace mabn::cpu {
namespace {

using torch::headeronly::MemoryFormat;
using torch::headeronly::ScalarType;
using torch::stable::Tensor;
using Sizes = std::vector<int64_t>;

void check(const Tensor& x, const Tensor& other) {
  const ScalarType type = x.scalar_type();
  STD_TORCH_CHECK(type == other.scalar_type() && (type == ScalarType::Float || type == ScalarType::Double),
                  "expected two tensors in fp32, or two in fp64");
  STD_TORCH_CHECK(x.dim() == 4 && x.is_contiguous() && x.numel() > 0, "expected a dense batch of images");
}

void check(const Tensor& x, const Tensor& other, int64_t outputs) {
  check(x, other);
  STD_TORCH_CHECK(outputs > 0 && outputs % kChannelStep == 0 && x.size(3) % kChannelStep == 0,
                  "channels must come in multiples of ", kChannelStep);
}

bool is_double(const Tensor& x) { return x.scalar_type() == ScalarType::Double; }

Tiling tiling_of(const Tensor& x, const Tensor& other, int64_t outputs, int64_t tile) {
  check(x, other, outputs);
  STD_TORCH_CHECK(tile == 3 || tile == 4, "a tile has 3 or 4 outputs a side");
  return {is_double(x), x.size(0), x.size(1), x.size(2), x.size(3), outputs, tile};
}

Weight weight_of(const Tensor& weight, const Tensor& x) {
  STD_TORCH_CHECK(weight.dim() == 4 && weight.size(1) == x.size(3), "expected a weight of [K, C, rows, columns]");
  return {weight.data_ptr(), weight.stride(0), weight.stride(1), weight.stride(2), weight.stride(3)};
}

Tensor empty(Sizes size, const Tensor& like, MemoryFormat format) {
  return torch::stable::empty(size, like.scalar_type(), std::nullopt, like.device(), std::nullopt, format);
}

Tensor convolve(Tensor x, Tensor weight, bool flipped, int64_t tile) {
  const Tiling shape = tiling_of(x, weight, weight.size(0), tile);
  STD_TORCH_CHECK(weight.size(2) == 3 && weight.size(3) == 3, "expected a weight of 3 x 3 taps");
  Tensor y = empty({shape.images, shape.outputs, shape.height, shape.width}, x, MemoryFormat::ChannelsLast);
  run(Convolve{shape, x.data_ptr(), weight_of(weight, x), flipped, y.data_ptr()});
  return y;
}

Tensor correlate(Tensor x, Tensor dy, int64_t tile) {
  const Tiling shape = tiling_of(x, dy, dy.size(3), tile);
  STD_TORCH_CHECK(dy.dim() == 4 && dy.is_contiguous() && dy.size(0) == shape.images && dy.size(1) == shape.height &&
                      dy.size(2) == shape.width, "expected a dense [N, H, W, K]");
  Tensor shares = empty({shape.blocks(), shape.outputs, 3, 3, shape.inputs}, x, MemoryFormat::Contiguous);
  run(Correlate{shape, x.data_ptr(), dy.data_ptr(), shares.data_ptr()});
  return shares;
}

// The result is `size` pixels down and across. Whatever lies outside x counts as zero.
Tensor convolve_sparse(Tensor x, Tensor weight, bool transposed, Sizes size, Sizes stride, Sizes padding) {
  const int64_t outputs = weight.size(0);
  check(x, weight, outputs);
  STD_TORCH_CHECK(std::min(x.size(3), outputs) >= kFewestChannels, "expected at least ", kFewestChannels, " channels");
  const auto axis = [&](int i) {
    STD_TORCH_CHECK(stride.at(i) > 0 && padding.at(i) >= 0, "expected a positive stride and no negative padding");
    return ConvolveSparse::Axis{x.size(1 + i), size.at(i), weight.size(2 + i), stride[i], padding[i]};
  };
  Tensor y = empty({x.size(0), outputs, size.at(0), size.at(1)}, x, MemoryFormat::ChannelsLast);
  run(ConvolveSparse{is_double(x), transposed, x.size(0), x.size(3), outputs, axis(0), axis(1), x.data_ptr(),
                     weight_of(weight, x), y.data_ptr()});
  return y;
}

// [N, C, H, W] to [N, H, W, C] or back, both dense.
Tensor move_channels(Tensor x, bool to_last) {
  check(x, x);
  const int64_t n = x.size(0), a = x.size(1), b = x.size(2), c = x.size(3), rows = to_last ? a : a * b;
  Tensor y = empty(to_last ? Sizes{n, b, c, a} : Sizes{n, c, a, b}, x, MemoryFormat::Contiguous);
  run(Transpose{is_double(x), n, rows, a * b * c / rows, x.data_ptr(), y.data_ptr()});
  return y;
}

}  // namespace
}  // namespace mabn::cpu

// The extra level of macro expands `space` before torch turns it into a string.
#define MABN_REGISTER_CONVOLUTIONS(space)                              \
  STABLE_TORCH_LIBRARY_IMPL(space, CPU, m) {                           \
    m.impl("convolve", TORCH_BOX(&mabn::cpu::convolve));               \
    m.impl("correlate", TORCH_BOX(&mabn::cpu::correlate));             \
    m.impl("convolve_sparse", TORCH_BOX(&mabn::cpu::convolve_sparse)); \
    m.impl("move_channels", TORCH_BOX(&mabn::cpu::move_channels));     \
  }
MABN_REGISTER_CONVOLUTIONS(MABN_NAMESPACE)
