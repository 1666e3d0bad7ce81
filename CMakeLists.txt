cmake_minimum_required(VERSION 3.24)
project(mabn_fast LANGUAGES CXX)

set(TORCH_DIR "" CACHE PATH "The torch package to take headers and libraries from")
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
# torch is loaded before these libraries are, and the one that built them may be gone by then.
set(CMAKE_SKIP_RPATH ON)

# One library of operators, on torch's stable ABI so that it serves torch 2.11 and later.
function(add_operators name)
  add_library(${name} MODULE ${ARGN})
  set_target_properties(${name} PROPERTIES PREFIX "_" SUFFIX ".so")
  target_compile_definitions(${name} PRIVATE TORCH_TARGET_VERSION=0x020b000000000000 MABN_NAMESPACE=mabn_fast_${name})
  target_include_directories(${name} SYSTEM PRIVATE ${TORCH_DIR}/include)
  target_link_directories(${name} PRIVATE ${TORCH_DIR}/lib)
  target_link_libraries(${name} PRIVATE torch_cpu)
endfunction()

# Each instruction set is a library of its own, so the linker can't hand one's code to another.
function(add_cpu_operators name)
  add_operators(${name} csrc/cpu/kernels.cpp csrc/cpu/blend.cpp csrc/cpu/binding.cpp csrc/cpu/packed.cpp
                csrc/cpu/direct.cpp csrc/cpu/grouped.cpp csrc/cpu/winograd.cpp csrc/cpu/writer.cpp
                csrc/cpu/pooling.cpp csrc/cpu/layout.cpp csrc/cpu/convolution_binding.cpp)
  target_compile_options(${name} PRIVATE -O3 -Wall -fno-math-errno ${ARGN}
                         $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized>)
endfunction()

add_cpu_operators(baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_cpu_operators(avx2 -mavx2 -mfma -mf16c -mbmi)
  add_cpu_operators(avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma -mf16c -mbmi)
endif()

# CUDA is optional: without it, Triton serves the GPU.
include(CheckLanguage)
include(CheckSourceCompiles)
if(EXISTS ${TORCH_DIR}/lib/libtorch_cuda.so)
  check_language(CUDA)
endif()
if(CMAKE_CUDA_COMPILER)
  set(CMAKE_CUDA_STANDARD 17)
  set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
  set(chosen_architectures ${CMAKE_CUDA_ARCHITECTURES} $ENV{CUDAARCHS})
  enable_language(CUDA)
  if(NOT chosen_architectures)
    # Machine code for each generation from sm_80 on, and PTX for later ones. The kernels use nothing
    # newer than sm_80, so one PTX serves them all, which halves the build. sm_75 needs its own, as it
    # has no instruction that rounds to bf16.
    set(CMAKE_CUDA_ARCHITECTURES OFF)
    execute_process(COMMAND ${CMAKE_CUDA_COMPILER} --list-gpu-code OUTPUT_VARIABLE known ERROR_QUIET)
    string(REGEX MATCHALL "sm_([89]|[1-9][0-9])0" generations "${known}")
    string(APPEND CMAKE_CUDA_FLAGS " -gencode=arch=compute_75,code=sm_75")
    foreach(code compute_80 ${generations})
      string(APPEND CMAKE_CUDA_FLAGS " -gencode=arch=compute_80,code=${code}")
    endforeach()
  endif()
  string(APPEND CMAKE_CUDA_FLAGS " --threads=0")
  # Fails if nvcc is too old, or at odds with the host's C++ library.
  check_source_compiles(CUDA "#include <string>\n#include \"${PROJECT_SOURCE_DIR}/csrc/cuda/launch.cuh\"\nint main() {}" CUDA_WORKS)
endif()
if(CUDA_WORKS)
  add_operators(cuda csrc/cuda/kernels.cu csrc/cuda/binding.cpp)
  target_compile_definitions(cuda PRIVATE USE_CUDA)
  target_link_libraries(cuda PRIVATE torch_cuda)
else()
  message(STATUS "Not building the CUDA kernels: they need a working nvcc and a torch built for CUDA")
endif()
