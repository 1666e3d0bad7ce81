// A max-pool with channels last. torch's always writes 64-bit indices, which in fp32 are twice its result's size.
#include <limits>

#include "kernels.h"
#include "rows.h"

namespace mabn::cpu {
namespace {

constexpr int64_t kGrain = 16 << 10;  // outputs below which a second thread doesn't pay
constexpr int64_t kAhead = 16;        // pixels that are fetched in advance

struct Window {
  int64_t begin, end;

  Window(Axis a, int64_t output, int64_t inputs)
      : begin(std::max<int64_t>(output * a.stride - a.padding, 0)),
        end(std::min(output * a.stride - a.padding + a.taps, inputs)) {}
};

// As in torch, the first of equal values wins, and the last NaN.
template <class A, bool WithIndices>
void pool_row(const Pooling job, int64_t image, int64_t row) {
  using V = Lanes<A>;
  using Indices = decltype(V{} == V{});
  using Index = std::remove_reference_t<decltype(Indices{}[0])>;
  const Images x = job.x, y = job.y;
  const A* from = static_cast<const A*>(x.data) + x.offset(image, 0, 0);
  const Window down(job.down, row, x.height);
  for (int64_t column = 0; column < y.width; ++column) {
    const Window across(job.across, column, x.width);
    const int64_t at = y.offset(image, row * y.width + column, 0);
    for (int64_t c = 0; c < x.channels; c += kLanes<A>) {
      V most = V{} - std::numeric_limits<A>::infinity();
      Indices where = Indices{} + Index(down.begin * x.width + across.begin);
      for (int64_t r = down.begin; r < down.end; ++r)
        for (int64_t pixel = r * x.width + across.begin; pixel < r * x.width + across.end; ++pixel) {
          __builtin_prefetch(from + (pixel + kAhead) * x.channels + c);
          const V value = load_first(from + pixel * x.channels + c, x.channels - c);
          const Indices wins = (value > most) | (value != value);
          most = wins ? value : most;
          if constexpr (WithIndices) where = wins ? Indices{} + Index(pixel) : where;
        }
      store_first(static_cast<A*>(y.data) + at + c, most, x.channels - c);
      if constexpr (WithIndices) store_first(static_cast<A*>(job.indices) + at + c, (V)where, x.channels - c);
    }
  }
}

template <class A>
void launch(const Pooling& job) {
  const Images y = job.y;
  const auto pool = job.indices ? pool_row<A, true> : pool_row<A, false>;
  parallel_for(y.count * y.height, divide_up(kGrain, y.width * y.channels), [&](int64_t begin, int64_t end) {
    for (int64_t line = begin; line < end; ++line) pool(job, line / y.height, line % y.height);
  });
}

}  // namespace

void run(const Pooling& job) { job.is_double ? launch<double>(job) : launch<float>(job); }

}  // namespace mabn::cpu
