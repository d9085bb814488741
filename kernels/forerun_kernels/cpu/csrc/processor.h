// What this processor, and its operating system, can run.
#pragma once

namespace forerun {

// Whether everything is there that the instruction set of that name needs.
struct Features {
  bool avx2, avx_vnni, avx512_vnni, avx512_bf16, amx, twin;
};

Features features();

// Lets every thread of the process use AMX's tiles, or throws std::runtime_error.
void request_tiles();

}  // namespace forerun
