// Registers the convolutions of winograd.h. Their schemas are in mabn_fast/kernels/winograd.py.
#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>

#include "winograd.h"

namespace mabn::cpu {
namespace {

using torch::headeronly::MemoryFormat;
using torch::headeronly::ScalarType;
using torch::stable::Tensor;

Convolution shape_of(const Tensor& x, const Tensor& other, int64_t outputs, int64_t tile) {
  const ScalarType type = x.scalar_type();
  STD_TORCH_CHECK(type == other.scalar_type() && (type == ScalarType::Float || type == ScalarType::Double),
                  "expected two tensors in fp32, or two in fp64");
  STD_TORCH_CHECK(x.dim() == 4 && x.is_contiguous() && x.numel() > 0, "expected a dense [N, H, W, C]");
  STD_TORCH_CHECK(outputs > 0 && outputs % kChannelStep == 0 && x.size(3) % kChannelStep == 0,
                  "channels must come in multiples of ", kChannelStep);
  STD_TORCH_CHECK(tile == 3 || tile == 4, "a tile has 3 or 4 outputs a side");
  return {type == ScalarType::Double, x.size(0), x.size(1), x.size(2), x.size(3), outputs, tile};
}

Tensor empty(std::vector<int64_t> size, const Tensor& like, MemoryFormat format) {
  return torch::stable::empty(size, like.scalar_type(), std::nullopt, like.device(), std::nullopt, format);
}

Tensor convolve(Tensor x, Tensor weight, bool flipped, int64_t tile) {
  const Convolution shape = shape_of(x, weight, weight.size(0), tile);
  STD_TORCH_CHECK(weight.dim() == 4 && weight.size(1) == shape.inputs && weight.size(2) == 3 && weight.size(3) == 3,
                  "expected a weight of [K, C, 3, 3]");
  Tensor y = empty({shape.images, shape.outputs, shape.height, shape.width}, x, MemoryFormat::ChannelsLast);
  run(Convolve{shape, x.data_ptr(), weight.data_ptr(), weight.stride(0), weight.stride(1), weight.stride(2),
               weight.stride(3), flipped, y.data_ptr()});
  return y;
}

Tensor correlate(Tensor x, Tensor dy, int64_t tile) {
  const Convolution shape = shape_of(x, dy, dy.size(3), tile);
  STD_TORCH_CHECK(dy.dim() == 4 && dy.is_contiguous() && dy.size(0) == shape.images && dy.size(1) == shape.height &&
                      dy.size(2) == shape.width, "expected a dense [N, H, W, K]");
  Tensor shares = empty({shape.blocks(), shape.outputs, 3, 3, shape.inputs}, x, MemoryFormat::Contiguous);
  run(Correlate{shape, x.data_ptr(), dy.data_ptr(), shares.data_ptr()});
  return shares;
}

}  // namespace
}  // namespace mabn::cpu

// The extra level of macro expands `space` before torch turns it into a string.
#define MABN_REGISTER_WINOGRAD(space)                      \
  STABLE_TORCH_LIBRARY_IMPL(space, CPU, m) {               \
    m.impl("convolve", TORCH_BOX(&mabn::cpu::convolve));   \
    m.impl("correlate", TORCH_BOX(&mabn::cpu::correlate)); \
  }
MABN_REGISTER_WINOGRAD(MABN_NAMESPACE)
