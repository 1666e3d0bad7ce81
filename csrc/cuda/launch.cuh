// Chooses each job's kernels and launches them through a Launcher, which has
//   launch(kernel, blocks, arguments...)   with kThreads threads a block, in order
//   scratch(bytes)                         memory that lasts until the job has run
//   enough_blocks                          see geometry.h
// The tests' Launcher runs this same code on the host.
#pragma once

#include <tuple>

#include "blend.cuh"
#include "gated.cuh"
#include "sweep.cuh"

namespace mabn::cuda {

template <class Operation>
bool fits_packs(const Operation& operation, const Problem& problem, int elements, int bytes) {
  uintptr_t addresses = 0;
  for (const void* stream : operation.in) addresses |= reinterpret_cast<uintptr_t>(stream);
  for (const void* stream : operation.out) addresses |= reinterpret_cast<uintptr_t>(stream);
  return problem.line_length() % elements == 0 && addresses % bytes == 0;
}

template <class Operation, class T, int V, bool ChannelsLast>
auto variant() {
  return std::tuple(&sweep<Operation, T, V, ChannelsLast>, V, kRoundSteps<Operation, V, ChannelsLast>);
}

// The kernel with the widest packs that the problem allows, their size, and the steps in its rounds.
template <class T, class Operation>
auto choose_sweep(const Operation& operation, const Problem& problem) {
  // Eight channels of a gated operation would spill, and its fp64 is bound by arithmetic.
  constexpr int kFull = !Operation::kIsGated ? 16 / sizeof(T) : sizeof(T) == 8 ? 1 : 4;
  const bool full = fits_packs(operation, problem, kFull, kFull * sizeof(T));
  if (problem.channels_last) return full ? variant<Operation, T, kFull, true>() : variant<Operation, T, 1, true>();
  if constexpr (kFull == 8)  // 14x14 planes
    if (!full && fits_packs(operation, problem, 4, 8)) return variant<Operation, T, 4, false>();
  return full ? variant<Operation, T, kFull, false>() : variant<Operation, T, 1, false>();
}

template <class T, class Operation, class Launcher>
void launch_as(const Operation& operation, const Problem& problem, const Launcher& launcher) {
  using Sum = typename Operation::Sum;
  if (problem.channels == 0) return;
  const auto [kernel, pack, round] = choose_sweep<T>(operation, problem);
  const bool empty = problem.images * problem.positions == 0;
  const Geometry g = empty ? Geometry{} : cut(problem, pack, round, launcher.enough_blocks);
  bool gathers = false;
  if constexpr (kHasSums<Operation>) gathers = operation.wants_sums() && !g.is_final();
  Sum* partial = gathers ? static_cast<Sum*>(launcher.scratch(g.rows() * problem.channels * sizeof(Sum))) : nullptr;

  if (!empty) launcher.launch(kernel, g.blocks(), operation, problem, g, partial);
  if constexpr (kHasSums<Operation>) {
    const int width_log2 = gather_width_log2(g.slab == Slab::Domain ? g.chunks : g.rows());
    const int64_t blocks = problem.domains * ceil_div(problem.channels, 1 << width_log2);
    if (gathers) launcher.launch(gather<Operation>, blocks, operation, problem, g, partial, width_log2);
  }
}

template <template <class> class Operation, class Job, class Launcher>
void launch_by_dtype(const Job& job, const Launcher& launcher) {
  switch (job.problem.dtype) {
    case Dtype::Float32: return launch_as<float>(Operation<float>(job), job.problem, launcher);
    case Dtype::Float64: return launch_as<double>(Operation<double>(job), job.problem, launcher);
    case Dtype::BFloat16: return launch_as<__nv_bfloat16>(Operation<float>(job), job.problem, launcher);
    case Dtype::Float16: return launch_as<__half>(Operation<float>(job), job.problem, launcher);
  }
}

template <class Launcher>
void launch(const Forward& job, const Launcher& launcher) {
  if (job.activation.is_gated()) launch_by_dtype<GatedForwardOperation>(job, launcher);
  else launch_by_dtype<ForwardOperation>(job, launcher);
}

template <class Launcher>
void launch(const Backward& job, const Launcher& launcher) {
  if (job.derivative.activation.is_gated()) launch_by_dtype<GatedBackwardOperation>(job, launcher);
  else launch_by_dtype<BackwardOperation>(job, launcher);
}

template <class Launcher>
void launch(const DoubleBackward& job, const Launcher& launcher) {
  if (job.derivative.activation.is_gated()) launch_by_dtype<GatedDoubleBackwardOperation>(job, launcher);
  else launch_by_dtype<DoubleBackwardOperation>(job, launcher);
}

template <class Launcher>
void launch(const Statistics& job, const Launcher& launcher) {
  launch_by_dtype<StatisticsOperation>(job, launcher);
}

template <class Launcher>
void launch(const Blend& job, const Launcher& launcher) {
  const auto kernel = job.is_double ? (job.pulls ? &blend<double, true> : &blend<double, false>)
                                    : (job.pulls ? &blend<float, true> : &blend<float, false>);
  launcher.launch(kernel, job.domains, job);
}

}  // namespace mabn::cuda
