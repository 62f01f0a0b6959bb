// Products of packed elements, and instructions in which the threads of a warp exchange registers.
#include <algorithm>

#include "machine.h"

namespace {

void require_members(Warp& warp, Lanes lanes, int members) {
  for_lanes(lanes, [&](int lane) {
    if ((warp[members][lane] & warp.alive) != lanes)
      throw Fault("the threads that reached a warp-wide instruction are not those of its mask");
  });
}

Step shuffle(Instruction& instruction) {
  std::string mode = instruction.take_any({"up", "down", "bfly", "idx"});
  if (mode.empty() || !instruction.take("sync") || !instruction.take("b32")) throw Fault("no mode");
  std::vector<int> results = instruction.operands.at(0).registers;
  int a = instruction.reg(1), b = instruction.reg(2), c = instruction.reg(3);
  return [=, members = instruction.reg(4)](Warp& warp, Lanes lanes) {
    require_members(warp, lanes, members);
    u64 values[WARP];
    std::copy_n(warp[a], WARP, values);
    for_lanes(lanes, [&](int lane) {
      int given = warp[b][lane] & 31, segment = warp[c][lane] >> 8 & 31;
      int first = lane & segment, limit = first | (warp[c][lane] & 31 & ~segment);
      int source = mode[0] == 'u'   ? lane - given
                   : mode[0] == 'd' ? lane + given
                   : mode[0] == 'b' ? lane ^ given
                                    : first | (given & ~segment);
      bool valid = mode[0] == 'u' ? source >= limit : source <= limit;
      if (valid && !(lanes >> source & 1)) throw Fault("a shuffle from a thread that is not there");
      warp[results[0]][lane] = values[valid ? source : lane];
      if (results.size() > 1) warp[results[1]][lane] = valid;
    });
  };
}

// The fragments of "Matrix Fragments for mma.m16n8k16" and "m16n8k32" in the PTX ISA. A thread
// has a group, lane / 4, and a place in it, lane % 4. A register holds neighbours along K.
template <class Number, int DEPTH, class ReadA, class ReadB>
void multiply(Warp& warp, const std::vector<Operand>& operands, ReadA read_a, ReadB read_b) {
  constexpr int PACKED = DEPTH / 8, BITS = 32 / PACKED;
  Number a[16][DEPTH], b[DEPTH][8], c[16][8];
  for (int lane = 0; lane < WARP; lane++) {
    int group = lane / 4, place = lane % 4;
    auto held = [&](int operand, int index) { return warp[operands[operand].registers[index]][lane]; };
    for (int index = 0; index < 4; index++) {
      c[group + index / 2 * 8][place * 2 + index % 2] = bits_as<Number>(held(3, index));
      for (int i = 0; i < PACKED; i++) {
        int k = place * PACKED + i;
        a[group + index % 2 * 8][k + index / 2 * DEPTH / 2] = read_a(held(1, index) >> i * BITS);
        if (index < 2) b[k + index * DEPTH / 2][group] = read_b(held(2, index) >> i * BITS);
      }
    }
  }
  for (int k = 0; k < DEPTH; k++)
    for (int row = 0; row < 16; row++)
      for (int column = 0; column < 8; column++) c[row][column] += a[row][k] * b[k][column];
  for (int lane = 0; lane < WARP; lane++)
    for (int index = 0; index < 4; index++)
      warp[operands[0].registers[index]][lane] =
          bits_as<u32>(c[lane / 4 + index / 2 * 8][lane % 4 * 2 + index % 2]);
}

Step matrix_multiply(Instruction& instruction) {
  std::string form;
  for (const std::string& modifier : instruction.modifiers) form += "." + modifier;
  instruction.modifiers.clear();
  std::vector<Operand> operands = instruction.operands;
  for (size_t i = 0; i < 4; i++)
    if (operands.at(i).registers.size() != (i == 2 ? 2 : 4)) throw Fault("no such form");
  auto step = [&](auto zero, auto depth, auto read_a, auto read_b) -> Step {
    return [=](Warp& warp, Lanes lanes) {
      require_whole_warp(lanes);
      multiply<decltype(zero), decltype(depth)::value>(warp, operands, read_a, read_b);
    };
  };
  auto f16 = [](u64 raw) { return float(bits_as<_Float16>(raw)); };
  auto bf16 = [](u64 raw) { return bits_as<float>(u32(raw << 16)); };
  auto s8 = [](u64 raw) { return u32(int8_t(raw)); };
  auto u8 = [](u64 raw) { return u32(uint8_t(raw)); };
  auto tf32 = [](u64 raw) { return bits_as<float>(u32(raw) & ~0x1FFFu); };
  std::integral_constant<int, 8> k8;
  std::integral_constant<int, 16> k16;
  std::integral_constant<int, 32> k32;
  if (form == ".sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32") return step(0.f, k8, tf32, tf32);
  if (form == ".sync.aligned.m16n8k16.row.col.f32.f16.f16.f32") return step(0.f, k16, f16, f16);
  if (form == ".sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32") return step(0.f, k16, bf16, bf16);
  if (form == ".sync.aligned.m16n8k32.row.col.s32.s8.s8.s32") return step(0u, k32, s8, s8);
  if (form == ".sync.aligned.m16n8k32.row.col.s32.u8.s8.s32") return step(0u, k32, u8, s8);
  throw Fault("no such form");
}

// To the nearest, with ties away from zero.
Step round_to_tf32(Instruction& instruction) {
  if (!instruction.take("rna") || !instruction.take("f32")) throw Fault("no such form");
  return [d = instruction.reg(0), a = instruction.reg(1)](Warp& warp, Lanes lanes) {
    for_lanes(lanes, [&](int lane) {
      u32 bits = warp[a][lane];
      warp[d][lane] = (bits << 1 > 0xFF000000 ? 0x7FFFFFFF : bits + 0x1000) & ~0x1FFFu;
    });
  };
}

Step dot_of_bytes(Instruction& instruction) {
  if (!instruction.take("s32") || !instruction.take("s32")) throw Fault("no such form");
  int d = instruction.reg(0), a = instruction.reg(1), b = instruction.reg(2), c = instruction.reg(3);
  return [=](Warp& warp, Lanes lanes) {
    for_lanes(lanes, [&](int lane) {
      u32 sum = warp[c][lane];
      for (int bit = 0; bit < 32; bit += 8)
        sum += int8_t(warp[a][lane] >> bit) * int8_t(warp[b][lane] >> bit);
      warp[d][lane] = sum;
    });
  };
}

}  // namespace

Step decode_collective(Instruction& instruction) {
  if (instruction.opcode == "shfl") return shuffle(instruction);
  if (instruction.opcode == "mma") return matrix_multiply(instruction);
  if (instruction.opcode == "cvt" && instruction.take("tf32")) return round_to_tf32(instruction);
  if (instruction.opcode == "dp4a") return dot_of_bytes(instruction);
  if (instruction.opcode == "bar" && instruction.take("warp") && instruction.take("sync"))
    return [members = instruction.reg(0)](Warp& warp, Lanes lanes) {
      require_members(warp, lanes, members);
      warp.shared.warp_barrier(warp.first_thread);
    };
  return {};
}
