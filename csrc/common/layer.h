// A whole batch norm layer as one operator each way: checks, allocation and kernels. For a small layer, and
// for most on a GPU, doing those from Python takes longer than the kernels do. The schemas are in
// mabn_fast/kernels/native.py, and Device is as in unpack.h.
#pragma once

#include <tuple>

#include "unpack.h"

namespace mabn::layer {

using torch::headeronly::IntHeaderOnlyArrayRef;

inline int32_t device_type(const Tensor& t) {
  int32_t type;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_device_type(t.get(), &type));
  return type;
}

// On the device of `like`. torch::stable::new_empty would take a slower way, through the boxed dispatcher.
inline Tensor allocate(const Tensor& like, IntHeaderOnlyArrayRef sizes, IntHeaderOnlyArrayRef strides, int32_t dtype) {
  AtenTensorHandle handle;
  TORCH_ERROR_CODE_CHECK(aoti_torch_empty_strided(sizes.size(), sizes.data(), strides.data(), dtype, device_type(like),
                                                  like.get_device_index(), &handle));
  return Tensor(handle);
}

inline int32_t dtype_code(const Tensor& t) {
  int32_t code;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_dtype(t.get(), &code));
  return code;
}

inline Tensor allocate_like(const Tensor& t) { return allocate(t, t.sizes(), t.strides(), dtype_code(t)); }

inline Tensor allocate_rows(const Tensor& like, int64_t rows, int64_t length, int32_t dtype) {
  return allocate(like, {rows, length}, {length, 1}, dtype);
}

// As `prefers_channels_last` in mabn_fast/functional/arguments.py, which must read the same mask.
inline bool prefers_channels_last(const Tensor& x) {
  return x.numel() == x.size(0) * x.size(1) || (x.stride(1) == 1 && x.size(1) > 1);
}

// In the layout that torch's result would have.
inline bool is_dense(const Tensor& x) {
  if (x.is_contiguous()) return true;
  int64_t expected = x.size(1);
  for (int64_t axis = x.dim() - 1; axis >= 0; expected *= x.size(axis), axis -= axis == 2 ? 2 : 1)
    if (x.stride(axis) != expected) return false;
  return x.stride(1) == 1 && x.dim() >= 4;
}

inline bool is_beside(const Tensor& t, const Tensor& x, ScalarType type, IntHeaderOnlyArrayRef sizes,
                      IntHeaderOnlyArrayRef strides) {
  return device_type(t) == device_type(x) && t.get_device_index() == x.get_device_index() && t.scalar_type() == type &&
         t.sizes().equals(sizes) && t.strides().equals(strides);
}

// Row i of [mean, var, share].
inline Table row(const Tensor& statistics, int i) {
  return {static_cast<char*>(statistics.data_ptr()) + i * statistics.size(1) * statistics.element_size(), 0};
}

// With `batches`, the layer is in training mode. Gives y, the batch's statistics and the mask, or for a call
// that is unusual in any way, nothing.
template <class Device>
std::tuple<MaybeTensor, MaybeTensor, MaybeTensor> forward(Tensor x, MaybeTensor residual, Tensor weight, Tensor bias,
                                                          Tensor mean, Tensor var, MaybeTensor batches, double momentum,
                                                          double eps, int64_t activation, double slope,
                                                          bool for_backward) {
  const ScalarType type = x.scalar_type();
  if (!is_activation_type(type) || !(eps > 0) || x.numel() <= x.size(1) || !is_dense(x)) return {};
  for (const Tensor* table : {&weight, &bias, &mean, &var})
    if (!is_beside(*table, x, table_type(type), {x.size(1)}, {1})) return {};
  if (residual && !is_beside(*residual, x, type, x.sizes(), x.strides())) return {};
  if (batches && !is_beside(*batches, x, ScalarType::Long, {}, {})) return {};

  const Unpacker in(x, std::nullopt, 1, prefers_channels_last(x));
  const Problem p = in.problem;
  const Activation f = unpack_activation(activation, slope);
  Normaliser norm{in.table(mean), in.table(var), in.table(weight), eps};
  MaybeTensor statistics, mask;
  if (batches) {
    statistics = allocate_rows(x, 3, p.channels, dtype_code(weight));
    const auto to = [&](int i) { return const_cast<void*>(row(*statistics, i).data); };
    Device::run(Statistics{p, x.data_ptr(), to(0), to(1), to(2), in.running(mean, var, batches, momentum)}, x);
    norm.mean = row(*statistics, 0), norm.var = row(*statistics, 1);
  }
  if (for_backward && f.kind != Activation::None && !f.is_gated())
    mask = allocate_rows(x, p.images * p.lines_per_image(), p.mask_bytes_per_line(), aoti_torch_dtype_uint8());
  Tensor y = allocate_like(x);
  Device::run(
      Forward{p, norm, in.table(bias), x.data_ptr(), in.activation(residual), f, y.data_ptr(), in.mask(mask)}, x);
  return {y, statistics, mask};
}

// Gives dx, dresidual, dweight and dbias. dy has the strides that x had.
template <class Device>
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
    const int64_t channels = in.problem.channels;
    STD_TORCH_CHECK(x && is_beside(*statistics, dy, table_type(dy.scalar_type()), {3, channels}, {channels, 1}),
                    "expected x and its statistics");
    job.norm.mean = row(*statistics, 0), job.norm.var = row(*statistics, 1);
    // A CPU is bound by the gate's arithmetic. So the first sweep leaves g for the second, if that rounds nothing.
    const bool keeps_g = dy.is_cpu() && dx && job.derivative.activation.is_gated() && dy.element_size() > 2;
    if (keeps_g) job.dresidual = in.activation(dresidual ? dresidual : dx);
    Device::run(job, dy);
    if (keeps_g) job.dy = job.dresidual, job.derivative = {};
    job.p = in.table(dweight), job.q = in.table(dbias), job.share = row(*statistics, 2);
    job.dweight = job.dbias = nullptr;
  }
  job.dx = in.activation(dx), job.dresidual = job.dresidual ? nullptr : in.activation(dresidual);
  if (job.dx || job.dresidual || job.dweight) Device::run(job, dy);
  return {dx, dresidual, dweight, dbias};
}

}  // namespace mabn::layer

// For every device, so that a table on another one is declined like any other unusual call.
#define MABN_REGISTER_LAYER(space, Device)                               \
  STABLE_TORCH_LIBRARY_IMPL(space, CompositeExplicitAutograd, m) {       \
    m.impl("layer_forward", TORCH_BOX(&mabn::layer::forward<Device>));   \
    m.impl("layer_backward", TORCH_BOX(&mabn::layer::backward<Device>)); \
  }
