// Lets another operator run a convolution, and take its result.
#pragma once

#include <vector>

#include "../common/unpack.h"
#include "convolution.h"

namespace mabn::cpu {

// The arguments are those of the `convolve` operators, of which `algorithm` picks one. Of `y`, only the shape counts.
void convolve_into(Sink& sink, const Tensor& x, const Tensor& weight, const Tensor& y, int64_t algorithm,
                   const std::vector<int64_t>& geometry, bool transposed);

}  // namespace mabn::cpu
