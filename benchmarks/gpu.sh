#!/usr/bin/env bash
# Builds, tests and benchmarks on a bare, offline GPU machine within 8 minutes.
#
#   [STAGES="name ..."] benchmarks/gpu.sh [--cpu] [--no-build] [FOLDER]
#
# The tests run side by side, and then the benchmarks one at a time, the most important first. Each stage adds
# a line to FOLDER/summary.md (runs/gpu by default) and leaves its log and its table of ratios beside it, so a
# run that is cut short keeps its results. STAGES chooses among them.
# --cpu rehearses the same stages with no GPU, at tiny sizes and with ten times the time.
# --no-build keeps the libraries that are in mabn_fast/kernels. One build serves every supported torch.
#
# Needs cmake, g++, nvcc, and python with Triton, setuptools, pytest, hypothesis and the package's own
# dependencies, except tyro, wilds and imagecodecs.
# Exits with status 1 if a stage failed, ran out of time or was skipped, or if all of its tests were.
set -uo pipefail

device=cuda sizes=() patience=1 builds=1 kernels="gpu_cuda" layers="cuda or triton"
while [[ ${1-} == --cpu || ${1-} == --no-build ]]; do
  [[ $1 == --cpu ]] && device=cpu sizes=(--quick) patience=10 kernels="baseline and not large" layers="baseline"
  [[ $1 == --no-build ]] && builds=0
  shift
done
if [[ $# -gt 1 || ${1-} == -* ]]; then
  echo "usage: $0 [--cpu] [--no-build] [FOLDER]" >&2
  exit 2
fi
root=$(realpath "$(dirname "$0")/..")
out=$(realpath -m "${1-$root/runs/gpu}")
mkdir -p "$out" && cd "$root" || exit 2
export PYTHONPATH=$root${PYTHONPATH:+:$PYTHONPATH} PYTHONUNBUFFERED=1 MABN_FAST_TEST_HUGE=1 HF_HUB_OFFLINE=1
deadline=$((470 * patience)) status=0 checks=() known="build triton-tests triton-blend info"

# Prints those of the named modules that are not installed.
missing() {
  python -c 'import sys, importlib.util as u; print(*(m for m in sys.argv[1:] if not u.find_spec(m)))' "$@"
}

# stage NAME SECONDS "MODULES" COMMAND...
stage() {
  local name=$1 limit=$(($2 * patience)) start=$SECONDS absent verdict
  [[ " ${STAGES-$name} " == *" $name "* ]] || return 0
  absent=$(missing $3)
  shift 3
  ((limit > deadline - start)) && limit=$((deadline - start))
  if [[ $absent ]]; then
    verdict="SKIPPED: needs $absent" status=1
  elif ((limit < 10)); then
    verdict="SKIPPED: no time left" status=1
  else
    timeout --kill-after=5 "$limit" "$@" >"$out/$name.log" 2>&1
    case $? in
      0)
        verdict="passed"
        [[ $* != *" -m pytest "* ]] || grep -qE '[0-9]+ passed' "$out/$name.log" ||
          verdict="SKIPPED: no test ran" status=1
        ;;
      124) verdict="OUT OF TIME" status=1 ;;
      *) verdict="FAILED" status=1 && tail -n 30 "$out/$name.log" ;;
    esac
    verdict+=" after $((SECONDS - start)) s; $(tail -n 1 "$out/$name.log")"
  fi
  echo "- $name: $verdict" | tee -a "$out/summary.md"
}

# [needs=MODULES] check NAME WORKERS TESTS...   In the background.
check() {
  local workers=()
  known+=" $1"
  [[ $device == cpu || $(missing xdist) ]] || workers=(-n "$2" -p no:benchmark)
  (
    stage "$1" 150 "pytest hypothesis safetensors ${needs-}" \
      env OMP_NUM_THREADS=1 python -m pytest -q "${workers[@]}" "${@:3}"
    exit $status
  ) &
  checks+=($!)
}

# [needs=MODULES] measure NAME SECONDS TESTS...
measure() {
  local table=$out/$1.md
  known+=" $1"
  rm -f "$table"
  stage "$1" "$2" "pytest torchvision safetensors ${needs-}" \
    python -m pytest -q "${@:3}" --full --device "$device" "${sizes[@]}" --ratios "$table"
  [[ ! -f $table ]] || { echo && cat "$table" && echo; } | tee -a "$out/summary.md"
}

if [[ $device == cuda ]] && ! python -c 'import sys, torch; sys.exit(not torch.cuda.is_available())'; then
  echo "torch sees no GPU; --cpu rehearses without one" >&2
  exit 2
fi

echo "# $device, $(date -u '+%F %R') UTC" >"$out/summary.md"
if [[ $device == cuda ]]; then
  export CUDAARCHS=${CUDAARCHS:-native} # several times quicker than a build for every card
  check triton-tests 6 tests/kernels/test_{primitives,gpu_runtime}.py -k gpu_triton # these need no build
  check triton-blend 4 tests/kernels/test_blend_kernel.py -k gpu_triton
fi
((builds)) && stage build 180 "torch setuptools" python setup.py build_ext --inplace
check kernel-tests 2 tests/kernels/test_{primitives,blend_kernel,gpu_runtime}.py -k "$kernels"
check layer-tests 4 tests/functional tests/nn/test_{affine,layers,norms}.py -k "$layers"
check graph-tests 1 tests/engine/test_{graphs,world}.py -k "$device or graph_is_not_freed"
needs="torchvision rich" check method-tests 3 tests/methods/test_on_a_gpu.py -k "on_$device"
stage info 60 torch python -m mabn_fast.info
for pid in "${checks[@]}"; do wait "$pid" || status=1; done

measure meta-step 100 benchmarks/test_meta_step.py
measure kernels 90 benchmarks/test_kernels.py -k "not compiled"
measure drop-in 90 benchmarks/test_{host,adapting,many_domains,invarnorm_step,mixed_precision}.py -k "not compiled"
needs=rich measure train 120 benchmarks/test_train.py
measure compiled 180 benchmarks/test_{mixed_precision,kernels}.py -k "compiled and not triton"
measure models 180 benchmarks/test_models.py
measure cpu-threads 75 benchmarks/test_threads.py
for name in ${STAGES-}; do
  [[ " $known " == *" $name "* ]] || { echo "- $name: NO SUCH STAGE" | tee -a "$out/summary.md" && status=1; }
done
echo "Results are in $out"
exit $status
