// Hopper's `wgmma`, for operands under the 128-byte swizzle. Each warp does its own 16 rows.
#include "machine.h"

namespace {

constexpr int DEPTH_BYTES = 32, ROW_BYTES = 128, CHUNK = 16, GROUP = 4;

// "Matrix Descriptor Format" in the PTX ISA.
struct Matrix {
  u32 start, eight_rows;

  explicit Matrix(const u64* descriptors) {
    u64 descriptor = descriptors[0];
    for (int lane = 0; lane < WARP; lane++)
      if (descriptors[lane] != descriptor) throw Fault("the threads' descriptors differ");
    if (descriptor >> 46 != 1 << 16) throw Fault("not the 128-byte swizzle, from an aligned start");
    start = (descriptor & 0x3FFF) * CHUNK, eight_rows = (descriptor >> 32 & 0x3FFF) * CHUNK;
    if (start % (8 * ROW_BYTES) >= ROW_BYTES) throw Fault("a start inside the swizzle's pattern");
  }

  u32 address(int row, int byte) const {
    u32 plain = start + row / 8 * eight_rows + row % 8 * ROW_BYTES + byte;
    return plain ^ (plain >> 7 & 7) << 4;
  }
};

struct Product {
  int columns;
  Type total, left, right;
  std::vector<Operand> operands;
  int transposes_right;  // A register, or -1.

  template <class Number>
  void run(Warp& warp) const {
    const int bytes = left.bytes(), depth = DEPTH_BYTES / bytes, packed = 4 / bytes;
    auto number = [](const Type& type, u64 raw) -> Number {
      return type.is_float() ? Number(type.to_real(raw)) : Number(i64(type.extend(raw)));
    };
    auto fetch = [&](const Matrix& matrix, const Type& type, int row, int count, auto put) {
      for (int first = 0; first < count; first += CHUNK / bytes) {
        u8 data[CHUNK + 8] = {};
        u32 address = matrix.address(row, first * bytes);
        warp.shared.read_by_proxy(warp.first_thread, address, CHUNK, data);
        warp.reads.push_back({address, warp.committed_products});
        for (int i = 0; i < CHUNK / bytes; i++) {
          u64 raw;
          std::memcpy(&raw, data + i * bytes, 8);
          put(first + i, number(type, raw));
        }
      }
    };
    Number a[16][32], b[32][256], c[16][256] = {};
    if (const std::vector<int>& words = operands[1].registers; words.size() == 4) {
      for (int lane = 0; lane < WARP; lane++)
        for (int word = 0; word < 4; word++)
          for (int i = 0; i < packed; i++)
            a[lane / 4 + word % 2 * 8][lane % 4 * packed + i + word / 2 * depth / 2] =
                number(left, warp[words[word]][lane] >> 8 * bytes * i);
    } else {
      Matrix matrix(warp[words.at(0)]);
      for (int row = 0, first = warp.first_thread / WARP % GROUP * 16; row < 16; row++)
        fetch(matrix, left, first + row, depth, [&](int k, Number x) { a[row][k] = x; });
    }
    Matrix matrix(warp[operands[2].registers.at(0)]);
    if (transposes_right >= 0 && warp[transposes_right][0]) {
      if (columns * bytes > ROW_BYTES) throw Fault("the stand-in transposes only one panel");
      for (int k = 0; k < depth; k++)
        fetch(matrix, right, k, columns, [&](int column, Number x) { b[k][column] = x; });
    } else {
      for (int column = 0; column < columns; column++)
        fetch(matrix, right, column, depth, [&](int k, Number x) { b[k][column] = x; });
    }
    auto each_total = [&](auto visit) {
      for (int i = 0; i < columns / 2; i++)
        for (int lane = 0; lane < WARP; lane++)
          visit(c[lane / 4 + i / 2 % 2 * 8][i / 4 * 8 + lane % 4 * 2 + i % 2],
                warp[operands[0].registers[i]][lane]);
    };
    if (warp[operands[3].registers.at(0)][0] & 1)
      each_total([](Number& sum, u64 held) { sum = bits_as<Number>(held); });
    for (int row = 0; row < 16; row++)
      for (int k = 0; k < depth; k++)
        for (int column = 0; column < columns; column++) c[row][column] += a[row][k] * b[k][column];
    each_total([](Number sum, u64& held) { held = bits_as<u32>(sum); });
  }
};

void require_whole_group(Warp& warp) {
  if ((warp.first_thread | (GROUP * WARP - 1)) >= warp.launch.block[0])
    throw Fault("not a whole group of warps");
}

Step multiply(Instruction& instruction) {
  int columns = 0, depth = 0;
  std::string shape = instruction.modifiers.at(0);
  if (std::sscanf(shape.c_str(), "m64n%dk%d", &columns, &depth) != 2) throw Fault("no shape");
  instruction.take(shape);
  Product product{columns, instruction.take_type(), instruction.take_type(),
                  instruction.take_type(), instruction.operands, -1};
  if (int(product.operands.at(0).registers.size()) != columns / 2 || columns > 256 ||
      depth * product.left.bytes() != DEPTH_BYTES)
    throw Fault("no such form");
  if (product.total.is_float()) product.transposes_right = instruction.reg(product.operands.size() - 1);
  return [=](Warp& warp, Lanes lanes) {
    require_whole_warp(lanes);
    require_whole_group(warp);
    product.total.is_float() ? product.run<float>(warp) : product.run<u32>(warp);
    for (int total : product.operands[0].registers) warp.unsettled[total] = warp.committed_products;
  };
}

// A product may read its operands as late as the wait that covers it.
void finish_reads(Warp& warp, u64 groups_left) {
  size_t kept = 0;
  for (Warp::Read read : warp.reads) {
    u8 data[CHUNK];
    if (read.group + groups_left >= warp.committed_products) warp.reads[kept++] = read;
    else warp.shared.read_by_proxy(warp.first_thread, read.address, CHUNK, data);
  }
  warp.reads.resize(kept);
  for (auto at = warp.unsettled.begin(); at != warp.unsettled.end();)
    at = at->second + groups_left < warp.committed_products ? warp.unsettled.erase(at) : std::next(at);
}

}  // namespace

void require_settled(Warp& warp, const Instruction& instruction) {
  const std::vector<Operand>& operands = instruction.operands;
  if (instruction.opcode == "wgmma") return;
  // LLVM copies the operands of each piece of assembly, and ptxas merges the registers again.
  if (instruction.opcode == "mov" && operands[0].registers.size() + operands[1].registers.size() == 2) {
    auto source = warp.unsettled.find(instruction.reg(1));
    if (source == warp.unsettled.end()) warp.unsettled.erase(instruction.reg(0));
    else warp.unsettled[instruction.reg(0)] = source->second;
    return;
  }
  for (const Operand& operand : operands)
    for (int index : operand.registers)
      if (warp.unsettled.count(index)) throw Fault("no wait for the wgmma into this register");
}

Step decode_warpgroup(Instruction& instruction) {
  if (instruction.text == "fence.proxy.async.shared::cta") {
    instruction.modifiers.clear();
    return [](Warp& warp, Lanes) { warp.shared.proxy_fence(warp.first_thread); };
  }
  if (instruction.opcode == "setmaxnreg" && !instruction.take_any({"inc", "dec"}).empty() &&
      instruction.take("sync") && instruction.take("aligned") && instruction.take("u32"))
    return [](Warp& warp, Lanes lanes) { require_whole_warp(lanes), require_whole_group(warp); };
  if (instruction.opcode != "wgmma" || !instruction.take("sync") || !instruction.take("aligned"))
    return {};
  if (instruction.take("mma_async")) return multiply(instruction);
  if (instruction.take("fence")) return [](Warp&, Lanes lanes) { require_whole_warp(lanes); };
  if (instruction.take("commit_group")) return [](Warp& warp, Lanes) { warp.committed_products++; };
  if (!instruction.take("wait_group")) return {};
  return [left = instruction.reg(0)](Warp& warp, Lanes) { finish_reads(warp, warp[left][0]); };
}
