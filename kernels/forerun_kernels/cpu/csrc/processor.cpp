#include "processor.h"

#ifdef __x86_64__
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>

namespace forerun {
namespace {

struct Leaf {
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;

  Leaf(unsigned leaf, unsigned subleaf) { __get_cpuid_count(leaf, subleaf, &eax, &ebx, &ecx, &edx); }
};

bool has_all(unsigned bits, unsigned wanted) { return (bits & wanted) == wanted; }

// The system must also keep the tiles and their configuration when it switches threads.
bool has_tiles() {
  constexpr unsigned kBf16TilesAndInt8 = 1 << 22 | 1 << 24 | 1 << 25, kTileState = 3 << 17;
  unsigned saved, upper;
  asm volatile("xgetbv" : "=a"(saved), "=d"(upper) : "c"(0));
  return has_all(Leaf(7, 0).edx, kBf16TilesAndInt8) && has_all(saved, kTileState);
}

}  // namespace

Features features() {
  constexpr unsigned kAvxVnni = 1 << 4;
  Features has{};
  has.avx2 = (Leaf(1, 0).ecx & bit_F16C) && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  has.avx_vnni = has.avx2 && Leaf(7, 0).eax >= 1 && (Leaf(7, 1).eax & kAvxVnni);
  has.avx512_vnni = has.avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                    __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl") &&
                    __builtin_cpu_supports("avx512vnni");
  has.avx512_bf16 = has.avx512_vnni && __builtin_cpu_supports("avx512bf16");
#ifdef __linux__
  has.amx = has.avx512_bf16 && has_tiles();
#endif
  has.twin = has.avx2;
  return has;
}

void request_tiles() {
#ifdef __linux__
  constexpr int kRequestPermission = 0x1023, kTileData = 18;  // ARCH_REQ_XCOMP_PERM and XFEATURE_XTILEDATA
  if (syscall(SYS_arch_prctl, kRequestPermission, kTileData) != 0) {
    throw std::system_error(errno, std::generic_category(), "Linux refused the permission to use AMX (arch_prctl)");
  }
#endif
}

}  // namespace forerun
#else
forerun::Features forerun::features() { return {.twin = true}; }
#endif
