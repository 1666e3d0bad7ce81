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
  add_operators(${name} csrc/cpu/kernels.cpp csrc/cpu/binding.cpp)
  target_compile_options(${name} PRIVATE -O3 -Wall -Wno-maybe-uninitialized -fno-math-errno ${ARGN})
endfunction()

add_cpu_operators(baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_cpu_operators(avx2 -mavx2 -mfma -mf16c)
  add_cpu_operators(avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma -mf16c)
endif()
