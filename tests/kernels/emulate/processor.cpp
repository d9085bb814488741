// Stands in for csrc/processor.cpp under `make emulate`, on a processor with AVX2 and no AMX. It claims every feature.
//
// AMX's instructions stay in the build as they are. Each raises SIGILL, and is then decoded from its bytes and run on
// the twin's tiles. That checks the assembly's operands, and that memory is written before an instruction reads it.
#include "../../../kernels/forerun_kernels/cpu/csrc/processor.h"

#include <signal.h>
#include <ucontext.h>

#include <cstdlib>

#include "../../../kernels/forerun_kernels/cpu/csrc/amx/twin_tiles.h"

namespace forerun {
namespace {

// In the order of their encoding.
constexpr int kRegisters[] = {REG_RAX, REG_RCX, REG_RDX, REG_RBX, REG_RSP, REG_RBP, REG_RSI, REG_RDI,
                              REG_R8,  REG_R9,  REG_R10, REG_R11, REG_R12, REG_R13, REG_R14, REG_R15};

enum Prefix { kNoPrefix, k66, kF3, kF2 };

constexpr int key(int opcode, int prefix, bool memory) { return opcode << 3 | prefix << 1 | memory; }

// A three-byte VEX prefix for the map 0F38, an opcode, and a ModRM byte with what that asks for.
struct Instruction {
  int kind, reg, rm, vvvv, length = 5;
  char* address = nullptr;  // without the index, which a tile takes as its stride
  Index index = 0;

  Instruction(const uint8_t* bytes, const greg_t* registers) {
    if (bytes[0] != 0xC4 || (bytes[1] & 0x1F) != 2) std::abort();
    int mod = bytes[4] >> 6;
    kind = key(bytes[3], bytes[2] & 3, mod != 3);
    reg = bytes[4] >> 3 & 7, rm = bytes[4] & 7, vvvv = ~bytes[2] >> 3 & 15;
    if (mod == 3) return;
    int base = rm;
    if (rm == 4) {
      int sib = bytes[length++], number = (sib >> 3 & 7) | (bytes[1] & 0x40 ? 0 : 8);
      if (number != 4) index = registers[kRegisters[number]] << (sib >> 6);
      base = sib & 7;
    }
    if (mod == 0 && base == 5) std::abort();  // an absolute address, or one relative to the instruction
    int32_t displacement = mod == 1 ? int8_t(bytes[length]) : 0;
    if (mod == 2) memcpy(&displacement, bytes + length, 4);
    length += mod * mod;
    address = reinterpret_cast<char*>(registers[kRegisters[base | (bytes[1] & 0x20 ? 0 : 8)]] + displacement);
  }
};

void emulate(int, siginfo_t*, void* context) {
  greg_t* registers = static_cast<ucontext_t*>(context)->uc_mcontext.gregs;
  const Instruction op(reinterpret_cast<const uint8_t*>(registers[REG_RIP]), registers);
  switch (op.kind) {
    case key(0x49, kNoPrefix, true): load_tile_config(*reinterpret_cast<TileConfig*>(op.address + op.index)); break;
    case key(0x49, k66, true): store_tile_config(*reinterpret_cast<TileConfig*>(op.address + op.index)); break;
    case key(0x49, kF2, false): twin_tiles.zero(op.reg); break;
    case key(0x4B, kF2, true): twin_tiles.load(op.reg, op.address, op.index); break;
    case key(0x4B, kF3, true): twin_tiles.store(op.reg, op.address, op.index); break;
    case key(0x5C, kF3, false): twin_tiles.dot_bfloat16(op.reg, op.rm, op.vvvv); break;
    case key(0x5E, kF3, false): twin_tiles.dot_bytes(op.reg, op.rm, op.vvvv); break;
    default: std::abort();
  }
  registers[REG_RIP] += op.length;
}

}  // namespace

Features features() { return {true, true, true, true, true, true}; }

// Until this is called the instructions are fatal, as they are without Linux's permission.
void request_tiles() {
  struct sigaction action = {};
  action.sa_sigaction = emulate;
  action.sa_flags = SA_SIGINFO;
  sigaction(SIGILL, &action, nullptr);
}

}  // namespace forerun
