// Under `make emulate`, this takes the place of the assembly in csrc/isa/vnni.h.
#pragma once

#include <stdint.h>

#define FORERUN_VNNI(name, sum, a, b) sum = emulated_##name(sum, a, b)

// Both wrap around, and neither saturates.
template <class Ints, class Words>
static inline Ints emulated_vpdpwssd(Ints sum, Words a, Words b) {
  return Ints(Words(sum) + Words((Ints(a << 16) >> 16) * (Ints(b << 16) >> 16)) +
              Words((Ints(a) >> 16) * (Ints(b) >> 16)));
}

template <class Ints, class Words>
__attribute__((noinline)) static Ints emulated_vpdpbusd(Ints sum, Words unsigned_bytes, Words signed_bytes) {
  Words total = Words(sum);
  for (int shift = 0; shift < 32; shift += 8)
    total += (unsigned_bytes >> shift & 0xFF) * Words(Ints(signed_bytes << (24 - shift)) >> 24);
  return Ints(total);
}
