// A whole batch norm layer as one operator each way: checks, allocation and kernels. For a small layer, doing
// those from Python costs several times what the kernels do. The schemas are in mabn_fast/kernels/native.py.
#include <torch/csrc/stable/ops.h>

#include <tuple>

#include "../common/unpack.h"
#include "kernels.h"

namespace mabn::cpu {
namespace {

using torch::headeronly::IntHeaderOnlyArrayRef;

Tensor empty(IntHeaderOnlyArrayRef sizes, IntHeaderOnlyArrayRef strides, ScalarType type) {
  const int32_t code = type == ScalarType::Byte     ? aoti_torch_dtype_uint8()
                       : type == ScalarType::Double ? aoti_torch_dtype_float64()
                                                    : aoti_torch_dtype_float32();
  AtenTensorHandle handle;
  TORCH_ERROR_CODE_CHECK(aoti_torch_empty_strided(sizes.size(), sizes.data(), strides.data(), code,
                                                  aoti_torch_device_type_cpu(), 0, &handle));
  return Tensor(handle);
}

Tensor allocate_like(const Tensor& t) { return empty(t.sizes(), t.strides(), t.scalar_type()); }

Tensor empty_rows(int64_t rows, int64_t length, ScalarType type) { return empty({rows, length}, {length, 1}, type); }

// As `prefers_channels_last` in mabn_fast/functional/arguments.py, which must read the same mask.
bool prefers_channels_last(const Tensor& x) {
  return x.numel() == x.size(0) * x.size(1) || (x.stride(1) == 1 && x.size(1) > 1);
}

// In the layout that torch's result would have.
bool is_dense(const Tensor& x) {
  if (x.is_contiguous()) return true;
  int64_t expected = x.size(1);
  for (int64_t axis = x.dim() - 1; axis >= 0; expected *= x.size(axis), axis -= axis == 2 ? 2 : 1)
    if (x.stride(axis) != expected) return false;
  return x.stride(1) == 1 && x.dim() >= 4;
}

bool is_like(const Tensor& t, const Tensor& x, IntHeaderOnlyArrayRef sizes, IntHeaderOnlyArrayRef strides) {
  return t.is_cpu() && t.scalar_type() == x.scalar_type() && t.sizes().equals(sizes) && t.strides().equals(strides);
}

// Row i of [mean, var, share].
Table row(const Tensor& statistics, int i) {
  return {static_cast<char*>(statistics.data_ptr()) + i * statistics.size(1) * statistics.element_size(), 0};
}

// With `batches`, the layer is in training mode. Gives y, the batch's statistics and the mask, or for a call
// that is unusual in any way, nothing.
std::tuple<MaybeTensor, MaybeTensor, MaybeTensor> forward(Tensor x, MaybeTensor residual, Tensor weight, Tensor bias,
                                                          Tensor mean, Tensor var, MaybeTensor batches, double momentum,
                                                          double eps, int64_t activation, double slope,
                                                          bool for_backward) {
  const ScalarType type = x.scalar_type();
  if (!(type == ScalarType::Float || type == ScalarType::Double) || !(eps > 0) || x.numel() <= x.size(1) ||
      !is_dense(x))
    return {};
  for (const Tensor* table : {&weight, &bias, &mean, &var})
    if (!is_like(*table, x, {x.size(1)}, {1})) return {};
  if (residual && !is_like(*residual, x, x.sizes(), x.strides())) return {};
  if (batches && !(batches->is_cpu() && batches->scalar_type() == ScalarType::Long && batches->dim() == 0)) return {};

  const Unpacker in(x, std::nullopt, 1, prefers_channels_last(x));
  const Problem p = in.problem;
  const Activation f = unpack_activation(activation, slope);
  Normaliser norm{in.table(mean), in.table(var), in.table(weight), eps};
  MaybeTensor statistics, mask;
  if (batches) {
    statistics = empty_rows(3, p.channels, type);
    const auto to = [&](int i) { return const_cast<void*>(row(*statistics, i).data); };
    run(Statistics{p, x.data_ptr(), to(0), to(1), to(2), in.running(mean, var, batches, momentum)});
    norm.mean = row(*statistics, 0), norm.var = row(*statistics, 1);
  }
  if (for_backward && f.kind != Activation::None && !f.is_gated())
    mask = empty_rows(p.images * p.lines_per_image(), p.mask_bytes_per_line(), ScalarType::Byte);
  Tensor y = allocate_like(x);
  run(Forward{p, norm, in.table(bias), x.data_ptr(), in.activation(residual), f, y.data_ptr(), in.mask(mask)});
  return {y, statistics, mask};
}

// Gives dx, dresidual, dweight and dbias. dy has the strides that x had.
std::tuple<MaybeTensor, MaybeTensor, MaybeTensor, MaybeTensor> backward(
    Tensor dy, MaybeTensor x, MaybeTensor residual, Tensor weight, MaybeTensor bias, MaybeTensor mean, MaybeTensor var,
    MaybeTensor statistics, MaybeTensor mask, double eps, int64_t activation, double slope, bool want_x,
    bool want_residual, bool want_sums) {
  const Unpacker in(dy, std::nullopt, 1, prefers_channels_last(dy));
  const auto wanted = [](bool want, const Tensor& like) {
    return want ? MaybeTensor(allocate_like(like)) : std::nullopt;
  };
  const MaybeTensor dx = wanted(want_x, dy), dresidual = wanted(want_residual, dy);
  const MaybeTensor dweight = wanted(want_sums || statistics, weight), dbias = wanted(want_sums || statistics, weight);
  Backward job{.problem = in.problem, .norm = {in.table(mean), in.table(var), in.table(weight), eps},
               .dy = in.activation(dy), .x = in.activation(x),
               .derivative = in.derivative(unpack_activation(activation, slope), mask, bias, residual),
               .dweight = in.sums(dweight), .dbias = in.sums(dbias)};
  if (statistics) {  // dx needs the sums first
    STD_TORCH_CHECK(x && is_like(*statistics, dy, {3, in.problem.channels}, {in.problem.channels, 1}),
                    "expected x and its statistics");
    job.norm.mean = row(*statistics, 0), job.norm.var = row(*statistics, 1);
    run(job);
    job.p = in.table(dweight), job.q = in.table(dbias), job.share = row(*statistics, 2);
    job.dweight = job.dbias = nullptr;
  }
  job.dx = in.activation(dx), job.dresidual = in.activation(dresidual);
  if (job.dx || job.dresidual || job.dweight) run(job);
  return {dx, dresidual, dweight, dbias};
}

}  // namespace
}  // namespace mabn::cpu

// For every device, so that a table on another one is declined like any other unusual call.
#define MABN_REGISTER_LAYER(space)                             \
  STABLE_TORCH_LIBRARY_IMPL(space, CompositeExplicitAutograd, m) { \
    m.impl("layer_forward", TORCH_BOX(&mabn::cpu::forward));   \
    m.impl("layer_backward", TORCH_BOX(&mabn::cpu::backward)); \
  }
MABN_REGISTER_LAYER(MABN_NAMESPACE)
