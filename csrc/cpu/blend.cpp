// The blend of common/blend.h, with a thread for each domain.
#include "../common/blend.h"

#include "kernels.h"

namespace mabn::cpu {
namespace {

struct Alone {
  static constexpr int kRun = 16;

  void each(int64_t count, const auto& work) const {
    for (int64_t i = 0; i < count; ++i) work(i);
  }
  void sum(auto&) const {}
  bool leads() const { return true; }
};

template <class A>
void compute(const Blend& job) {
  parallel_for(job.domains, 1, [&](int64_t begin, int64_t end) {
    const Alone team;
    for (int64_t domain = begin; domain < end; ++domain) {
      Blender<A, Alone> blender(job, domain, team);
      job.pulls ? blender.backward() : blender.forward();
    }
  });
}

}  // namespace

void run(const Blend& job) { job.is_double ? compute<double>(job) : compute<float>(job); }

}  // namespace mabn::cpu
