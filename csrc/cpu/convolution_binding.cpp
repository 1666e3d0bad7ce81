// Registers the kernels of convolution.h. Their schemas are in mabn_fast/kernels/convolution.py.
#include "convolution_binding.h"

#include <torch/csrc/stable/ops.h>

#include "kernels.h"

namespace mabn::cpu {
namespace {

using torch::headeronly::MemoryFormat;
using Sizes = std::vector<int64_t>;

enum Algorithm { Direct, Grouped, Winograd };

// An operator's `int[] geometry`, for the convolution itself even in a call for a gradient.
struct Geometry {
  Axis down, across;
  int64_t tile;

  explicit Geometry(const Sizes& g)
      : down{g.at(0), g.at(2), g.at(4)}, across{g.at(1), g.at(3), g.at(5)}, tile(g.at(6)) {
    for (Axis a : {down, across})
      STD_TORCH_CHECK(a.taps > 0 && a.stride > 0 && a.padding >= 0,
                      "expected taps, a positive stride and no negative padding");
  }
};

bool is_double(const Tensor& x, const Tensor& other) {
  const ScalarType type = x.scalar_type();
  STD_TORCH_CHECK(type == other.scalar_type() && (type == ScalarType::Float || type == ScalarType::Double),
                  "expected two tensors in fp32, or two in fp64");
  return type == ScalarType::Double;
}

// Channels last, if it is in both layouts.
Images images_of(const Tensor& x) {
  STD_TORCH_CHECK(x.dim() == 4 && x.numel() > 0, "expected a batch of images");
  const auto sizes = x.sizes(), strides = x.strides();
  Images images{x.data_ptr(), sizes[0], sizes[1], sizes[2], sizes[3], true};
  const int64_t steps[] = {images.offset(1, 0, 0), 1, images.offset(0, images.width, 0), images.channels};
  for (int axis = 0; axis < 4; ++axis) images.channels_last &= sizes[axis] == 1 || strides[axis] == steps[axis];
  STD_TORCH_CHECK(images.channels_last || x.is_contiguous(), "expected a dense batch of images");
  return images;
}

Tensor empty(const Sizes& size, const Tensor& like, bool channels_last) {
  const MemoryFormat format = channels_last ? MemoryFormat::ChannelsLast : MemoryFormat::Contiguous;
  return torch::stable::empty(size, like.scalar_type(), std::nullopt, like.device(), std::nullopt, format);
}

void check_winograd(const Images& x, const Images& y, const Geometry& g) {
  for (Axis a : {g.down, g.across})
    STD_TORCH_CHECK(a.taps == 3 && a.stride == 1 && a.padding == 1, "expected 3 x 3 taps that keep the size");
  STD_TORCH_CHECK(x.channels_last && x.height == y.height && x.width == y.width,
                  "expected channels last, and one size");
  STD_TORCH_CHECK(x.channels % kChannelStep == 0 && y.channels % kChannelStep == 0,
                  "channels must come in multiples of ", kChannelStep);
  STD_TORCH_CHECK(g.tile == 3 || g.tile == 4, "a tile has 3 or 4 outputs a side");
}

void check_direct(const Convolution& job) {
  const auto fits = [](Axis a, int64_t inputs, int64_t outputs) { return (outputs - 1) * a.stride + a.taps <= inputs; };
  const bool has_same_pixels = job.x.height == job.y.height && job.x.width == job.y.width;
  STD_TORCH_CHECK(is_pointwise(job.down) && is_pointwise(job.across) ? has_same_pixels
                  : is_stem(job)
                      ? fits(job.down, job.x.height, job.y.height) && fits(job.across, job.x.width, job.y.width)
                      : job.x.channels_last,
                  "expected channels last, or a result of this convolution's size");
  STD_TORCH_CHECK(job.y.channels_last || !job.transposed || job.across.stride == 1,
                  "a strided transpose gives channels last");
}

template <class A>
Weight packed(const Tensor& weight, const Tensor& strips) {
  const auto size = weight.sizes();
  const int64_t outputs = size[0], inputs = size[1], column = inputs * kStrip<A>, row = size[3] * column;
  STD_TORCH_CHECK(strips.scalar_type() == weight.scalar_type() && strips.is_contiguous() &&
                      strips.numel() == divide_up(outputs, kStrip<A>) * size[2] * row &&
                      reinterpret_cast<uintptr_t>(strips.data_ptr()) % 64 == 0,
                  "expected this weight's strips, on a cache line");
  return {strips.data_ptr(), 1, kStrip<A>, row, column, size[2] * row};
}

// With nothing to finish.
Convolution convolution_of(Algorithm kind, const Tensor& x, const Tensor& weight, const Images& to, const Geometry& g,
                           bool transposed) {
  const Images from = images_of(x);
  const int outputs = transposed, inputs = 1 - outputs;  // the weight's axes
  STD_TORCH_CHECK(weight.dim() == 4 && weight.size(2) == g.down.taps && weight.size(3) == g.across.taps &&
                      weight.size(kind == Grouped ? 0 : inputs) == from.channels,
                  "expected a weight for these channels and taps");
  STD_TORCH_CHECK(to.count == from.count && to.channels == weight.size(kind == Grouped ? 0 : outputs),
                  "expected a result for this batch and weight");
  const Weight w{weight.data_ptr(), weight.stride(outputs), weight.stride(inputs), weight.stride(2), weight.stride(3)};
  return {is_double(x, weight), transposed, from, to, w, g.down, g.across, {}};
}

void check_grouped(const Convolution& job, int64_t group) {
  STD_TORCH_CHECK((group == 1 || group == 4 || group == 8) && job.x.channels % group == 0,
                  "expected whole groups of 1, 4 or 8 channels");
}

void launch(Algorithm kind, const Convolution& job, const Tensor& weight, const Geometry& g) {
  if (kind == Direct) check_direct(job), run_direct(job);
  if (kind == Grouped) check_grouped(job, weight.size(1)), run_grouped(job, weight.size(1));
  if (kind == Winograd) check_winograd(job.x, job.y, g), run_winograd(job, g.tile);
}

template <Algorithm Kind>
void convolve(Tensor x, Tensor weight, Tensor y, Sizes geometry, bool transposed, MaybeTensor offset,
              MaybeTensor strips, MaybeTensor moments, MaybeTensor mean, MaybeTensor var, MaybeTensor gamma,
              MaybeTensor beta, MaybeTensor domain, int64_t domains, double eps, MaybeTensor residual,
              int64_t activation, double slope, MaybeTensor sums, MaybeTensor mask) {
  const Geometry g(geometry);
  const Images to = images_of(y);
  Convolution job = convolution_of(Kind, x, weight, to, g, transposed);
  STD_TORCH_CHECK(y.scalar_type() == x.scalar_type(), "expected a result for this batch and weight");
  STD_TORCH_CHECK(to.channels_last || !(sums || mask), "what a backward pass needs is written only channels last");
  STD_TORCH_CHECK(!(transposed && moments) && !(strips && (transposed || Kind != Direct)),
                  "a gradient has no moments, and only a direct forward pass has strips");
  const Unpacker in(y, domain, domains, to.channels_last);
  job.finish = {.offset = in.table(offset), .norm = {in.table(mean), in.table(var), in.table(gamma), eps},
                .bias = in.table(beta), .domain = in.problem.domain, .domains = domains,
                .residual = in.activation(residual), .activation = unpack_activation(activation, slope),
                .sums = in.activation(sums), .mask = in.mask(mask),
                .moments = in.values(moments, 2 * to.count * to.channels)};
  check_domains(in.problem);
  if (strips) job.weight = (job.is_double ? packed<double> : packed<float>)(weight, *strips);
  launch(Kind, job, weight, g);
}

// Shares of the weight's gradient: [shares, outputs, rows, columns, inputs],
// or depthwise [shares, rows, columns, channels].
template <Algorithm Kind>
Tensor correlate(Tensor x, Tensor dy, Sizes geometry) {
  const Geometry g(geometry);
  Correlation job{is_double(x, dy), images_of(x), images_of(dy), g.down, g.across, nullptr};
  STD_TORCH_CHECK(
      job.x.count == job.dy.count && (Kind == Grouped ? job.x.channels == job.dy.channels : job.dy.channels_last),
      "expected the gradient of this batch's result");
  if (Kind == Winograd) check_winograd(job.x, job.dy, g);
  Tensor shares = empty(Kind == Grouped ? Sizes{depthwise_shares(job), g.down.taps, g.across.taps, job.x.channels}
                                        : Sizes{winograd_shares(job, g.tile), job.dy.channels, 3, 3, job.x.channels},
                        x, false);
  job.shares = shares.data_ptr();
  Kind == Grouped ? run_depthwise(job) : run_winograd(job, g.tile);
  return shares;
}

void max_pool(Tensor x, Tensor y, MaybeTensor indices, Sizes geometry) {
  const Geometry g(geometry);
  const Images from = images_of(x), to = images_of(y);
  STD_TORCH_CHECK(from.channels_last && to.channels_last && from.count == to.count && from.channels == to.channels,
                  "expected this batch's result, with channels last");
  run(Pooling{is_double(x, y), from, to, g.down, g.across, Unpacker(y, std::nullopt, 1, true).activation(indices)});
}

// A dense batch in its other layout.
Tensor move_channels(Tensor x) {
  const Images from = images_of(x);
  Tensor y = empty({from.count, from.channels, from.height, from.width}, x, !from.channels_last);
  const int64_t rows = from.channels_last ? from.pixels() : from.channels;
  run(Transpose{is_double(x, x), from.count, rows, from.pixels() * from.channels / rows, from.data, y.data_ptr()});
  return y;
}

}  // namespace

void convolve_into(Sink& sink, const Tensor& x, const Tensor& weight, const Tensor& y, int64_t algorithm,
                   const Sizes& geometry, bool transposed) {
  STD_TORCH_CHECK(algorithm >= Direct && algorithm <= Winograd, "unknown algorithm");
  STD_TORCH_CHECK(y.dim() == 4 && y.numel() > 0 && y.size(1) % kSinkChannels == 0 && y.scalar_type() == x.scalar_type(),
                  "expected a result of this dtype, with channels in multiples of ", kSinkChannels);
  const Geometry g(geometry);
  const Images to{nullptr, y.size(0), y.size(1), y.size(2), y.size(3), true};
  Convolution job = convolution_of(Algorithm(algorithm), x, weight, to, g, transposed);
  job.finish.sink = &sink;
  launch(Algorithm(algorithm), job, weight, g);
}

}  // namespace mabn::cpu

// The extra level of macro expands `space` before torch turns it into a string.
#define MABN_REGISTER_CONVOLUTIONS(space)                            \
  STABLE_TORCH_LIBRARY_IMPL(space, CPU, m) {                         \
    using namespace mabn::cpu;                                       \
    m.impl("convolve_direct", TORCH_BOX(&convolve<Direct>));         \
    m.impl("convolve_grouped", TORCH_BOX(&convolve<Grouped>));       \
    m.impl("convolve_winograd", TORCH_BOX(&convolve<Winograd>));     \
    m.impl("correlate_depthwise", TORCH_BOX(&correlate<Grouped>));   \
    m.impl("correlate_winograd", TORCH_BOX(&correlate<Winograd>));   \
    m.impl("max_pool", TORCH_BOX(&max_pool));                        \
    m.impl("move_channels", TORCH_BOX(&move_channels));              \
  }
MABN_REGISTER_CONVOLUTIONS(MABN_NAMESPACE)
