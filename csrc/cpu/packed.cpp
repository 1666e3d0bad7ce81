// The backward passes of a frozen norm and its ReLU, for a meta-gradient. Symbols are as in kernels.cpp.
//
// The later passes read x and g only where the mask is on, so the first one packs those values together.
// Each may run the convolution that gives its incoming gradient, which then never reaches memory.
// The schemas are in mabn_fast/kernels/packed.py.
#include <array>
#include <bit>
#include <utility>

#include "../common/formulas.h"
#include "coefficients.h"
#include "convolution_binding.h"
#include "patch_sweep.h"

namespace mabn::cpu {
namespace {

using Sizes = std::vector<int64_t>;

constexpr int64_t kBandLines = 512;  // whose values lie together
constexpr int64_t kSlack = 16;       // values past the last, since vectors are read whole

// For 8 bits: the lanes that are on, or for each lane how many before it are.
template <bool Packs>
constexpr auto kOrders = [] {
  std::array<std::array<uint8_t, 8>, 256> orders{};
  for (int bits = 0; bits < 256; ++bits)
    for (int lane = 0, count = 0; lane < 8; ++lane)
      if (bits >> lane & 1) Packs ? orders[bits][count++] = lane : orders[bits][lane] = count++;
  return orders;
}();

// Moves the lanes that are on to the front, or back from there. The others are unspecified.
template <bool Packs, int N, class V>
MABN_INLINE V reordered(V v, uint32_t bits) {
#ifdef __AVX512F__
  if constexpr (N == 16)
    return (V)(Packs ? _mm512_maskz_compress_ps(bits, (__m512)v) : _mm512_maskz_expand_ps(bits, (__m512)v));
#endif
  const uint8_t* order = kOrders<Packs>[bits & 0xff].data();
#ifdef __AVX2__
  if constexpr (N == 8 && sizeof v == 32)
    return (V)_mm256_permutevar8x32_ps((__m256)v, _mm256_cvtepu8_epi32(_mm_cvtsi64_si128(load_raw<int64_t>(order))));
#endif
  V result;
  for (int lane = 0; lane < N; ++lane) result[lane] = v[order[lane % 8]];
  return result;
}

// x - mean and g, each with a value for every bit of the mask that is on.
struct Packed {
  void *centred, *g;
  const uint8_t* mask;
  const int64_t* starts;  // where the values of each 64 bits begin
};

// A site's share of those.
template <class A, int N, int K>
struct Run {
  using Values = Bundle<Vector<A, N>, K>;
  uint32_t bits = 0;
  int64_t start;

  template <bool ChannelsLast>
  MABN_INLINE Run(const Site<A, A, N, K, ChannelsLast>& at, const Packed& packed) {
    const uint64_t bit = 8 * at.mask_start + at.column;
    std::memcpy(&bits, packed.mask + bit / 8, at.kMaskBytes);
    bits >>= bit % 8;
    const uint64_t earlier = load_raw<uint64_t>(packed.mask + bit / 64 * 8) & ((uint64_t{1} << bit % 64) - 1);
    start = packed.starts[bit / 64] + std::popcount(earlier);
  }

  MABN_INLINE Values read(const void* packed) const {
    const A* from = static_cast<const A*>(packed) + start;
    __builtin_prefetch(from + 512), __builtin_prefetch(from + 528);
    return bundle<K>([&](int k) MABN_ALWAYS {
      const auto values = reordered<false, N>(load_raw<Vector<A, N>>(from), own(k));
      from += std::popcount(own(k));
      return keep_where<N>(bits, k * N, values, Vector<A, N>{});
    });
  }

  // A whole vector could reach into another thread's values.
  MABN_INLINE void write(void* packed, Values values) const {
    A* to = static_cast<A*>(packed) + start;
    __builtin_prefetch(to + 512, 1), __builtin_prefetch(to + 528, 1);
    if constexpr (kVectorBytes == 64 && N == kLanes<A>) {
      unrolled<K>([&](int k) MABN_ALWAYS {
        store_first(to, reordered<true, N>(values.parts[k], own(k)), std::popcount(own(k)));
        to += std::popcount(own(k));
      });
    } else {
      A kept[N * K], *end = kept;
      unrolled<K>([&](int k) MABN_ALWAYS {
        store_raw(end, reordered<true, N>(values.parts[k], own(k)), false);
        end += std::popcount(own(k));
      });
      std::copy(kept, end, to);
    }
  }

 private:
  MABN_INLINE uint32_t own(int k) const { return bits >> k * N & ((1u << N) - 1); }
};

// Runs a convolution into a sink. Empty if there is none.
using Source = std::function<void(Sink&)>;

// Runs body(site, the source's values there, or zeros), and returns the sums of its Terms.
template <class A>
std::vector<double> sweep_from(const Source& source, const Problem& problem, Pair read, Pair written,
                               const auto& body) {
  if (!source)
    return sweep<A, A>(problem, true, on_cache_lines(written[0], written[1]),
                       [=] BODY(at) { return body(at, typename decltype(at)::Values{}); });
  PatchSweep<A, std::decay_t<decltype(body)>> sink(problem, read, written, body);
  source(sink);
  return std::move(sink.totals);
}

enum class Pass { Only, First, Second };

// dx = weight * s * g, dresidual = g, and the two sums. The first of two passes packs. The second reads what was
// packed, and adds p * s * that g to dx: the double backward's d_x, which so needs no memory and no addition.
template <class A, Pass Which>
void compute(const Backward& job, const Packed packed, const Source& source) {
  const Coefficients<A> k(job.problem, job.norm, {}, job.p, {});
  const A *mean = k.mean, *scale = k.scale, *slope = k.slope;
  const auto body = [=](const auto at, auto g) MABN_ALWAYS {
    g = g + at.read(job.dy);
    at.mask(job.derivative, g);
    auto dx = g * at.coefficient(scale), centred = g;
    if constexpr (Which == Pass::Second) {
      const Run run(at, packed);
      centred = run.read(packed.centred), dx = dx + run.read(packed.g) * at.coefficient(slope);
    } else {
      centred = at.read(job.x) - at.coefficient(mean);
    }
    if constexpr (Which == Pass::First) {
      const Run run(at, packed);
      run.write(packed.centred, centred), run.write(packed.g, g);
    }
    if (job.dx) at.write(job.dx, dx);
    if (job.dresidual) at.write(job.dresidual, g);
    return Terms<decltype(g)>{g * centred, g};
  };
  const auto totals = sweep_from<A>(source, job.problem, {job.dy, job.x}, {job.dx, job.dresidual}, body);
  for_each_total(job.problem, totals, [&](int64_t i, double weighted, double plain) {
    static_cast<A*>(job.dweight)[i] = weighted * k.s[i];
    static_cast<A*>(job.dbias)[i] = plain;
  });
}

template <class A>
void compute(const Backward& job, const Packed packed, const Source& source) {
  if (!packed.g) compute<A, Pass::Only>(job, packed, source);
  else if (job.x) compute<A, Pass::First>(job, packed, source);
  else compute<A, Pass::Second>(job, packed, source);
}

// d_dy = m * (weight * s * u + v + p * h + q);  d_weight = sum(s * g * u).
template <class A>
void compute(const DoubleBackward& job, const Packed packed, const Source& source) {
  const Coefficients<A> k(job.problem, job.norm, {}, job.p, job.q);
  const A *scale = k.scale, *slope = k.slope, *q = k.shift;
  const auto body = [=](const auto at, auto u) MABN_ALWAYS {
    const Run run(at, packed);
    const auto centred = run.read(packed.centred);
    u = u + at.read(job.u);
    auto t = pulled_back(u, at.coefficient(scale), centred, at.coefficient(slope), at.coefficient(q)) + at.read(job.v);
    at.mask(job.derivative, t);
    at.write(job.d_dy, t);
    return Terms<decltype(t)>{run.read(packed.g) * u, {}};
  };
  for_each_total(job.problem, sweep_from<A>(source, job.problem, {job.u, job.v}, {job.d_dy}, body),
                 [&](int64_t i, double weighted, double) { static_cast<A*>(job.d_weight)[i] = weighted * k.s[i]; });
}

// Ends with the count of all. Found anew for each call, as they would take as much memory as the mask.
// Within a band, the same 64 channels of each line follow each other, since a convolution walks them so.
std::vector<int64_t> find_starts(const Tensor& mask) {
  STD_TORCH_CHECK(mask.scalar_type() == ScalarType::Byte && mask.is_contiguous() && mask.numel() % 8 == 0,
                  "expected a mask of whole 8-byte words");
  const uint8_t* bytes = static_cast<const uint8_t*>(mask.data_ptr());
  const int64_t words = mask.numel() / 8, line = mask.size(mask.dim() - 1), columns = line % 8 ? 1 : line / 8;
  std::vector<int64_t> starts(words + 1);
  int64_t total = 0;
  for (int64_t first = 0; first < words; first += kBandLines * columns)
    for (int64_t column = 0, end = std::min(first + kBandLines * columns, words); column < columns; ++column)
      for (int64_t i = first + column; i < end; i += columns)
        starts[i] = std::exchange(total, total + std::popcount(load_raw<uint64_t>(bytes + 8 * i)));
  starts[words] = total;
  return starts;
}

int64_t packed_size(Tensor mask) { return find_starts(mask).back() + kSlack; }

// The operators' last arguments. `like` has the shape of the layer's activations.
Source source_of(const Tensor& like, const MaybeTensor& images, const MaybeTensor& filters, int64_t algorithm,
                 const Sizes& geometry, bool transposed) {
  STD_TORCH_CHECK(!images == !filters, "a convolution needs images and filters");
  if (!images) return {};
  return [=](Sink& sink) { convolve_into(sink, *images, *filters, like, algorithm, geometry, transposed); };
}

template <class Job>
void run(const Job& job, const Unpacker& in, const MaybeTensor& centred, const MaybeTensor& g, const Tensor& mask,
         const Source& source) {
  const std::vector<int64_t> starts = g ? find_starts(mask) : std::vector<int64_t>(1);
  const int64_t size = starts.back() + kSlack;
  const Packed packed{in.values(centred, size), in.values(g, size), in.mask(mask), starts.data()};
  check_domains(in.problem);
  STD_TORCH_CHECK(in.problem.dtype == Dtype::Float32 || in.problem.dtype == Dtype::Float64, "expected fp32 or fp64");
  in.problem.dtype == Dtype::Float32 ? compute<float>(job, packed, source) : compute<double>(job, packed, source);
}

void packed_backward(Tensor like, MaybeTensor centred, MaybeTensor g, Tensor mask, Tensor mean, Tensor var,
                     Tensor weight, double eps, MaybeTensor domain, int64_t domains, MaybeTensor dy, MaybeTensor x,
                     MaybeTensor p, MaybeTensor dx, MaybeTensor dresidual, Tensor dweight, Tensor dbias,
                     MaybeTensor images, MaybeTensor filters, int64_t algorithm, Sizes geometry) {
  STD_TORCH_CHECK(!centred == !g && (x || g), "expected x, or what was packed");
  const Unpacker in(like, domain, domains, true);
  run(Backward{.problem = in.problem, .norm = {in.table(mean), in.table(var), in.table(weight), eps}, .p = in.table(p),
               .dy = in.activation(dy), .x = in.activation(x), .derivative = {{Activation::Relu}, in.mask(mask)},
               .dx = in.activation(dx), .dresidual = in.activation(dresidual), .dweight = in.sums(dweight),
               .dbias = in.sums(dbias)},
      in, centred, g, mask, source_of(like, images, filters, algorithm, geometry, true));
}

void packed_double_backward(Tensor centred, Tensor g, Tensor mask, Tensor mean, Tensor var, Tensor weight, double eps,
                            MaybeTensor domain, int64_t domains, MaybeTensor u, MaybeTensor v, MaybeTensor p,
                            MaybeTensor q, Tensor d_dy, Tensor d_weight, MaybeTensor images, MaybeTensor filters,
                            int64_t algorithm, Sizes geometry) {
  const Unpacker in(d_dy, domain, domains, true);
  run(DoubleBackward{.problem = in.problem, .norm = {in.table(mean), in.table(var), in.table(weight), eps},
                     .p = in.table(p), .q = in.table(q), .u = in.activation(u), .v = in.activation(v),
                     .derivative = {{Activation::Relu}, in.mask(mask)}, .d_dy = in.activation(d_dy),
                     .d_weight = in.sums(d_weight)},
      in, centred, g, mask, source_of(d_dy, images, filters, algorithm, geometry, false));
}

}  // namespace
}  // namespace mabn::cpu

#define MABN_REGISTER_PACKED(space)                                       \
  STABLE_TORCH_LIBRARY_IMPL(space, CPU, m) {                              \
    using namespace mabn::cpu;                                            \
    m.impl("packed_size", TORCH_BOX(&packed_size));                       \
    m.impl("packed_backward", TORCH_BOX(&packed_backward));               \
    m.impl("packed_double_backward", TORCH_BOX(&packed_double_backward)); \
  }
MABN_REGISTER_PACKED(MABN_NAMESPACE)
