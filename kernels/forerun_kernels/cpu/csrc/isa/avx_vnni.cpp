// AVX2 with AVX-VNNI.
#include "avx2.h"
#include "vnni.h"
// The kernels come after what they are built from.
#include "../simd/kernel_set.h"

const forerun::KernelSet forerun::avx_vnni_kernels = forerun::kKernelSet;
