// Instructions that touch memory.
#include "machine.h"

namespace {

enum Space { GLOBAL, SHARED, LOCAL, PARAMETER, GENERIC };
constexpr int WINDOW_BITS = 56;  // A generic address has its space above these.

Space take_space(Instruction& instruction) {
  std::string name =
      instruction.take_any({"global", "const", "shared", "shared::cta", "local", "param",
                            "param::entry"});
  if (name.empty()) return GENERIC;
  return name[0] == 's' ? SHARED : name == "local" ? LOCAL : name[0] == 'p' ? PARAMETER : GLOBAL;
}

struct Addresses {
  u64 of[WARP];
  Space space;

  Addresses(Warp& warp, Lanes lanes, const Operand& operand, Space named) : space(named) {
    const u64* base = warp[operand.registers[0]];
    if (named == GENERIC) space = Space(base[__builtin_ctz(lanes)] >> WINDOW_BITS);
    if (space >= GENERIC) throw Fault("an access outside global memory");
    for (int lane = 0; lane < WARP; lane++) {
      of[lane] = base[lane] + operand.offset - (named == GENERIC ? u64(space) << WINDOW_BITS : 0);
      if (space != GLOBAL) of[lane] = u32(of[lane]);
    }
  }

  void count(Warp& warp, Lanes lanes, int bytes, bool is_store) const {
    if (space == GLOBAL) warp.launch.global.request(of, lanes, bytes, is_store);
    if (space == SHARED) warp.launch.bank_conflicts[warp.at] += bank_conflicts(of, lanes, bytes);
  }

  // For any space but shared.
  u8* pointer(Warp& warp, int lane, int bytes) const {
    if (space == GLOBAL) return (u8*)of[lane];
    const Kernel& kernel = warp.launch.kernel;
    u64 size = space == LOCAL ? kernel.local_bytes : kernel.parameter_bytes;
    if (of[lane] % bytes || of[lane] + bytes > size) throw Fault("a bad local or parameter access");
    return of[lane] + (space == LOCAL ? &warp.local[lane * size] : warp.launch.parameters.data());
  }
};

Step load_or_store(Instruction& instruction, bool is_store) {
  Space space = take_space(instruction);
  instruction.take_any({"nc", "volatile"});
  std::string vector = instruction.take_any({"v2", "v4"});
  Type type = instruction.take_type();
  Operand address = instruction.operands.at(!is_store);
  std::vector<int> values = instruction.operands.at(is_store).registers;
  int each = type.bytes(), bytes = each * values.size();
  if (int(values.size()) != (vector.empty() ? 1 : vector[1] - '0') || bytes > 16)
    throw Fault("a wrong number of values");
  return [=](Warp& warp, Lanes lanes) {
    Addresses at(warp, lanes, address, space);
    at.count(warp, lanes, bytes, is_store);
    for_lanes(lanes, [&](int lane) {
      u8 data[24];
      u32 thread = warp.first_thread + lane;
      if (is_store) {
        for (size_t i = 0; i < values.size(); i++)
          std::memcpy(data + i * each, &warp[values[i]][lane], 8);
        if (at.space == SHARED) warp.shared.write(thread, at.of[lane], bytes, data);
        else std::memcpy(at.pointer(warp, lane, bytes), data, bytes);
        return;
      }
      if (at.space == SHARED) warp.shared.read(thread, at.of[lane], bytes, data);
      else std::memcpy(data, at.pointer(warp, lane, bytes), bytes);
      for (size_t i = 0; i < values.size(); i++) {
        u64 raw;
        std::memcpy(&raw, data + i * each, 8);
        warp[values[i]][lane] = type.extend(raw);
      }
    });
  };
}

Step convert_address(Instruction& instruction) {
  bool to_space = instruction.take("to");
  u64 window = u64(take_space(instruction)) << WINDOW_BITS;
  instruction.take("u64");
  return [=, d = instruction.reg(0), a = instruction.reg(1)](Warp& warp, Lanes lanes) {
    for_lanes(lanes, [&](int i) { warp[d][i] = warp[a][i] + (to_space ? -window : window); });
  };
}

Step start_copy(Instruction& instruction) {
  std::string level = instruction.take_any({"ca", "cg"});
  instruction.take("L2::128B");
  if (level.empty() || take_space(instruction) != GLOBAL || take_space(instruction) != SHARED)
    throw Fault("not a copy from global to shared memory");
  Operand target = instruction.operands.at(0), source = instruction.operands.at(1);
  int size = instruction.reg(2), used = instruction.reg(instruction.operands.size() - 1);
  return [=](Warp& warp, Lanes lanes) {
    u32 bytes = warp[size][0];
    if (bytes != 16 && (level == "cg" || (bytes != 4 && bytes != 8))) throw Fault("a bad size");
    Addresses to(warp, lanes, target, SHARED), from(warp, lanes, source, GLOBAL);
    Lanes reading = 0;
    for_lanes(lanes, [&](int lane) {
      u32 count = warp[used][lane];
      if (count && count != bytes) throw Fault("the stand-in copies all of the bytes or none");
      reading |= Lanes(count > 0) << lane;
    });
    to.count(warp, lanes, bytes, true);
    from.count(warp, reading, bytes, false);
    for_lanes(lanes, [&](int lane) {
      warp.shared.reserve(warp.first_thread + lane, to.of[lane], bytes);
      warp.copies.push_back({u32(to.of[lane]), bytes, u32(lane), warp.committed_groups[lane], {}});
      if (reading >> lane & 1) std::memcpy(warp.copies.back().data, (u8*)from.of[lane], bytes);
    });
  };
}

// A copy lands as late as PTX allows: at the wait that covers it.
void land_copies(Warp& warp, Lanes lanes, u64 groups_left) {
  size_t kept = 0;
  for (Warp::Copy& copy : warp.copies) {
    if (lanes >> copy.lane & 1 && copy.group + groups_left < warp.committed_groups[copy.lane])
      warp.shared.land(warp.first_thread + copy.lane, copy.address, copy.bytes, copy.data);
    else
      warp.copies[kept++] = copy;
  }
  warp.copies.resize(kept);
}

Step asynchronous_copy(Instruction& instruction) {
  if (!instruction.take("async")) throw Fault("not cp.async");
  std::string kind = instruction.take_any({"commit_group", "wait_group", "wait_all"});
  if (kind.empty()) return start_copy(instruction);
  bool commits = kind != "wait_group", waits = kind != "commit_group";
  int left = commits ? -1 : instruction.reg(0);
  return [=](Warp& warp, Lanes lanes) {
    if (commits) for_lanes(lanes, [&](int lane) { warp.committed_groups[lane]++; });
    if (waits) land_copies(warp, lanes, commits ? 0 : warp[left][0]);
  };
}

// Threads 8i to 8i + 7 name the rows of matrix i. Thread t gets elements 2(t % 4) and the next of
// row t / 4, or with `trans`, of that column.
Step load_matrices(Instruction& instruction) {
  for (const char* modifier : {"sync", "aligned", "m8n8", "b16"})
    if (!instruction.take(modifier)) throw Fault(std::string("no ") + modifier);
  bool transposed = instruction.take("trans");
  Space space = take_space(instruction);
  std::vector<int> results = instruction.operands.at(0).registers;
  if (!instruction.take("x" + std::to_string(results.size()))) throw Fault("a wrong count");
  return [=, address = instruction.operands.at(1)](Warp& warp, Lanes lanes) {
    require_whole_warp(lanes);
    Addresses at(warp, lanes, address, space);
    if (at.space != SHARED) throw Fault("ldmatrix reads only shared memory");
    at.count(warp, ~0u >> (WARP - 8 * results.size()), 16, false);
    for (size_t matrix = 0; matrix < results.size(); matrix++) {
      uint16_t rows[8][8];
      for (int row = 0, lane = 8 * matrix; row < 8; row++, lane++)
        warp.shared.read(warp.first_thread + lane, at.of[lane], 16, rows[row]);
      for (int lane = 0; lane < WARP; lane++) {
        int line = lane / 4, pair = lane % 4 * 2;
        warp[results[matrix]][lane] = transposed
                                          ? rows[pair][line] | u32(rows[pair + 1][line]) << 16
                                          : rows[line][pair] | u32(rows[line][pair + 1]) << 16;
      }
    }
  };
}

}  // namespace

Step decode_transfer(Instruction& instruction) {
  const std::string& opcode = instruction.opcode;
  if (opcode == "ld" || opcode == "st") return load_or_store(instruction, opcode == "st");
  if (opcode == "cvta") return convert_address(instruction);
  if (opcode == "cp") return asynchronous_copy(instruction);
  if (opcode == "ldmatrix") return load_matrices(instruction);
  return {};
}
