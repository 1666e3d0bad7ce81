// Registers the CUDA kernels, which run on the tensors' device and on its current stream.
#include <torch/csrc/inductor/aoti_torch/c/shim.h>
#include <torch/csrc/stable/accelerator.h>

#include "../common/layer.h"
#include "../common/unpack.h"
#include "kernels.h"

namespace mabn::cuda {

// torch's allocator reuses memory in stream order, so scratch may be freed before its kernels run.
struct Device final : Queue {
  const Tensor& like;
  MaybeTensor memory;

  explicit Device(const Tensor& like) : like(like) {
    TORCH_ERROR_CODE_CHECK(aoti_torch_get_current_cuda_stream(like.get_device_index(), &stream));
  }

  void* scratch(int64_t bytes) override {
    memory = layer::allocate_rows(like, 1, bytes, aoti_torch_dtype_uint8());
    return memory->data_ptr();
  }

  template <class Job>
  static void run(const Job& job, const Tensor& like) {
    // A CUDA tensor anywhere among the arguments brings a call here.
    STD_TORCH_CHECK(like.is_cuda(), "tensors are on different devices");
    const torch::stable::accelerator::DeviceGuard guard(like.get_device_index());
    Device device(like);
    cuda::run(job, device);
  }
};

}  // namespace mabn::cuda

MABN_REGISTER_OPERATORS(MABN_NAMESPACE, CUDA, mabn::cuda::Device)
MABN_REGISTER_LAYER(MABN_NAMESPACE, mabn::cuda::Device)

extern "C" __attribute__((visibility("default"))) const char* mabn_fast_cuda_obstacle() {
  return mabn::cuda::obstacle();
}
