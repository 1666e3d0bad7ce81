// Turns the operators' tensors into the plain structs of problem.h, for every binding file.
//
// The schemas are in mabn_fast/kernels/compiled.py, which also arranges layouts and allocates the
// outputs. The checks here keep a mistake there from becoming a stray access.
#pragma once

#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/tensor.h>

#include <optional>

#include "problem.h"

namespace mabn {

using torch::headeronly::ScalarType;
using torch::stable::Tensor;
using MaybeTensor = std::optional<Tensor>;

// From an operator's `int activation, float slope`.
inline Activation unpack_activation(int64_t kind, double slope) {
  STD_TORCH_CHECK(kind >= 0 && kind < Activation::kCount, "unknown activation");
  return {Activation::Kind(kind), slope};
}

inline bool is_activation_type(ScalarType type) {
  return type == ScalarType::Float || type == ScalarType::Double || type == ScalarType::BFloat16 ||
         type == ScalarType::Half;
}

inline ScalarType table_type(ScalarType type) { return type == ScalarType::Double ? type : ScalarType::Float; }

class Unpacker {
 public:
  Unpacker(const Tensor& like, const MaybeTensor& domain, int64_t domains, bool channels_last)
      : type_(like.scalar_type()), numel_(like.numel()), device_(like.get_device_index()) {
    STD_TORCH_CHECK(like.dim() >= 2 && domains >= 1, "expected [N, C, ...] and at least one domain");
    int64_t positions = 1;
    for (int64_t axis = 2; axis < like.dim(); ++axis) positions *= like.size(axis);
    problem = {dtype(), like.size(0), like.size(1), positions, domains, channels_last, nullptr};
    problem.domain = indices(domain, problem.images);
  }

  void* activation(const MaybeTensor& t) const {
    if (!t) return nullptr;
    STD_TORCH_CHECK(t->dim() >= 2, "expected [N, C, ...]");
    int64_t expected = 1;  // walk the axes from the innermost outwards
    for (int64_t step = 0, last = t->dim() - 1; step <= last && numel_ > 0; ++step) {
      const int64_t axis = !problem.channels_last || step == last ? last - step : step == 0 ? 1 : last + 1 - step;
      STD_TORCH_CHECK(t->size(axis) == 1 || t->stride(axis) == expected, "activation is not dense");
      expected *= t->size(axis);
    }
    return pointer(*t, type_, numel_);
  }

  uint8_t* mask(const MaybeTensor& t) const {
    const int64_t bytes = problem.images * problem.lines_per_image() * problem.mask_bytes_per_line();
    return static_cast<uint8_t*>(dense(t, ScalarType::Byte, bytes));
  }

  Table table(const MaybeTensor& t) const {
    if (!t) return {nullptr, 0};
    const bool shared = t->dim() == 1;
    STD_TORCH_CHECK(t->size(t->dim() - 1) == problem.channels, "table has the wrong number of channels");
    STD_TORCH_CHECK(problem.channels <= 1 || t->stride(t->dim() - 1) == 1, "table rows are not dense");
    return {pointer(*t, table_type(type_), (shared ? 1 : problem.domains) * problem.channels),
            shared ? 0 : t->stride(0)};
  }

  Derivative derivative(Activation f, const MaybeTensor& bits, const MaybeTensor& bias,
                        const MaybeTensor& residual) const {
    STD_TORCH_CHECK(!f.is_gated() || (bias && !bits), "a gated activation's derivative needs the bias, and no mask");
    return {f, mask(bits), table(bias), activation(residual)};
  }

  void* sums(const MaybeTensor& t) const { return values(t, problem.domains * problem.channels); }

  Running running(const MaybeTensor& mean, const MaybeTensor& var, const MaybeTensor& batches, double momentum) const {
    STD_TORCH_CHECK(!mean == !var && !mean == !batches, "running statistics come together");
    STD_TORCH_CHECK(!mean || problem.domains == 1, "running statistics follow one domain");
    return {sums(mean), sums(var), static_cast<int64_t*>(dense(batches, ScalarType::Long, 1)), momentum};
  }

  void* values(const MaybeTensor& t, int64_t count) const { return dense(t, table_type(type_), count); }

  const int64_t* indices(const MaybeTensor& t, int64_t count) const {
    return static_cast<const int64_t*>(dense(t, ScalarType::Long, count));
  }

  Problem problem;

 private:
  Dtype dtype() const {
    if (type_ == ScalarType::Double) return Dtype::Float64;
    if (type_ == ScalarType::BFloat16) return Dtype::BFloat16;
    if (type_ == ScalarType::Half) return Dtype::Float16;
    STD_TORCH_CHECK(is_activation_type(type_), "expected fp32, fp64, bf16 or fp16");
    return Dtype::Float32;
  }

  void* pointer(const Tensor& t, ScalarType type, int64_t numel) const {
    STD_TORCH_CHECK(t.scalar_type() == type && t.numel() == numel, "tensor has the wrong dtype or size");
    STD_TORCH_CHECK(t.get_device_index() == device_, "tensors are on different devices");
    return t.data_ptr();
  }

  void* dense(const MaybeTensor& t, ScalarType type, int64_t numel) const {
    STD_TORCH_CHECK(!t || t->is_contiguous(), "tensor is not contiguous");
    return t ? pointer(*t, type, numel) : nullptr;
  }

  ScalarType type_;
  int64_t numel_;
  int32_t device_;
};

// The operators. Device::run(job, like) launches a job on the device of the tensor `like`.
template <class Device>
struct Operators {
  static void forward(Tensor x, MaybeTensor residual, Tensor mean, Tensor var, Tensor weight, Tensor bias,
                      MaybeTensor domain, int64_t domains, bool channels_last, double eps, int64_t activation,
                      double slope, Tensor y, MaybeTensor mask) {
    const Unpacker in(x, domain, domains, channels_last);
    Device::run(Forward{in.problem, {in.table(mean), in.table(var), in.table(weight), eps}, in.table(bias),
                        in.activation(x), in.activation(residual), unpack_activation(activation, slope),
                        in.activation(y), in.mask(mask)},
                x);
  }

  static void backward(Tensor dy, MaybeTensor x, MaybeTensor residual, MaybeTensor mask, MaybeTensor p, MaybeTensor q,
                       MaybeTensor share, Tensor mean, Tensor var, Tensor weight, MaybeTensor bias, MaybeTensor domain,
                       int64_t domains, bool channels_last, double eps, int64_t activation, double slope,
                       MaybeTensor dx, MaybeTensor dresidual, MaybeTensor dweight, MaybeTensor dbias) {
    STD_TORCH_CHECK(!share || (p && q), "share needs p and q");
    STD_TORCH_CHECK(dweight.has_value() == dbias.has_value(), "dweight and dbias come together");
    const Unpacker in(dy, domain, domains, channels_last);
    Device::run(Backward{in.problem, {in.table(mean), in.table(var), in.table(weight), eps}, in.table(p),
                         in.table(q), in.table(share), in.activation(dy), in.activation(x),
                         in.derivative(unpack_activation(activation, slope), mask, bias, residual),
                         in.activation(dx), in.activation(dresidual), in.sums(dweight), in.sums(dbias)},
                dy);
  }

  static void double_backward(Tensor dy, MaybeTensor x, MaybeTensor residual, MaybeTensor mask, MaybeTensor u,
                              MaybeTensor v, MaybeTensor p, MaybeTensor q, Tensor mean, Tensor var, Tensor weight,
                              MaybeTensor bias, MaybeTensor domain, int64_t domains, bool channels_last, double eps,
                              int64_t activation, double slope, MaybeTensor d_dy, MaybeTensor d_x,
                              MaybeTensor d_residual, MaybeTensor d_weight, MaybeTensor d_bias) {
    const Activation f = unpack_activation(activation, slope);
    STD_TORCH_CHECK(f.is_gated() ? !d_bias == !d_weight : !d_bias && !d_residual,
                    "only a gated activation has d_residual and, with d_weight, d_bias");
    const Unpacker in(dy, domain, domains, channels_last);
    Device::run(DoubleBackward{in.problem, {in.table(mean), in.table(var), in.table(weight), eps}, in.table(p),
                               in.table(q), in.activation(dy), in.activation(x), in.activation(u),
                               in.activation(v), in.derivative(f, mask, bias, residual), in.activation(d_dy),
                               in.activation(d_x), in.activation(d_residual), in.sums(d_weight), in.sums(d_bias)},
                dy);
  }

  static void statistics(Tensor x, MaybeTensor domain, int64_t domains, bool channels_last, double momentum,
                         Tensor mean, Tensor var, Tensor share, MaybeTensor running_mean, MaybeTensor running_var,
                         MaybeTensor batches) {
    const Unpacker in(x, domain, domains, channels_last);
    Device::run(Statistics{in.problem, in.activation(x), in.sums(mean), in.sums(var), in.sums(share),
                           in.running(running_mean, running_var, batches, momentum)},
                x);
  }

  static void blend(Tensor mean, Tensor var, Tensor origin, Tensor variance, MaybeTensor between, MaybeTensor distinct,
                    MaybeTensor before, MaybeTensor ends, MaybeTensor gamma, MaybeTensor beta, MaybeTensor centre,
                    MaybeTensor centre_var, MaybeTensor down, MaybeTensor up, MaybeTensor coefficients,
                    MaybeTensor log_threshold, int64_t seen, double eps, double depth, double pace, double heed,
                    Tensor moments, Tensor summary, MaybeTensor new_gamma, MaybeTensor new_beta, int64_t positions,
                    MaybeTensor d_moments, MaybeTensor d_gamma, MaybeTensor d_beta, MaybeTensor scratch,
                    MaybeTensor pulls, MaybeTensor d_learned) {
    const Unpacker in(mean, std::nullopt, distinct ? distinct->numel() : ends ? ends->numel() : 1, true);
    const int64_t d = in.problem.domains, c = in.problem.channels, rows = in.problem.images;
    const int64_t rank = down && c ? down->numel() / (2 * c) : 0;
    STD_TORCH_CHECK(mean.scalar_type() == table_type(mean.scalar_type()) && rows > 0 && (ends || rows % d == 0),
                    "expected as many images for each domain, in fp32 or fp64");
    STD_TORCH_CHECK(!down == !up && !down == !coefficients && !down == !log_threshold && rank <= Blend::kRank,
                    "what is learned comes together, with a rank of at most ", Blend::kRank);
    STD_TORCH_CHECK(!centre == !centre_var && !new_gamma == !new_beta, "a pair of tensors lacks one");
    STD_TORCH_CHECK(!pulls || (scratch && !before && !down == !d_learned), "the backward pass lacks a tensor");
    STD_TORCH_CHECK(!ends || !(distinct || before || pulls),
                    "domains of different sizes have one batch and no gradient");
    Blend job{in.problem.dtype == Dtype::Float64, d, ends ? rows : rows / d, c, rank,
              in.values(mean, rows * c), in.values(var, rows * c), in.values(origin, c), in.values(variance, c),
              in.values(between, c), in.values(distinct, d), in.values(before, 4 * d * c),
              in.values(gamma, c), in.values(beta, c), in.values(centre, c), in.values(centre_var, c),
              in.values(down, 2 * c * rank), in.values(up, 2 * c * rank), in.values(coefficients, 2 * Blend::kFindings),
              in.values(log_threshold, 1), seen, eps, depth, pace, heed,
              in.values(moments, 4 * d * c), in.values(summary, 2 * d), in.sums(new_gamma), in.sums(new_beta),
              positions, in.values(d_moments, 4 * d * c), in.sums(d_gamma), in.sums(d_beta),
              in.values(scratch, 4 * d * c), in.values(pulls, 2 * rows * c)};
    job.d_learned = in.values(d_learned, d * job.learned_size());
    job.ends = in.indices(ends, d);
    Device::run(job, mean);
  }
};

}  // namespace mabn

// The extra level of macro expands `space` before torch turns it into a string.
#define MABN_REGISTER_OPERATORS(space, key, Device)                                  \
  STABLE_TORCH_LIBRARY_IMPL(space, key, m) {                                         \
    m.impl("forward", TORCH_BOX(&mabn::Operators<Device>::forward));                 \
    m.impl("backward", TORCH_BOX(&mabn::Operators<Device>::backward));               \
    m.impl("double_backward", TORCH_BOX(&mabn::Operators<Device>::double_backward)); \
    m.impl("statistics", TORCH_BOX(&mabn::Operators<Device>::statistics));           \
    m.impl("blend", TORCH_BOX(&mabn::Operators<Device>::blend));                     \
  }
