// Hopper's mbarriers, and TMA's loads by tensor maps that the kernel builds for itself.
#include <algorithm>

#include "machine.h"

namespace {

constexpr int MAP_BYTES = 128, ROW_BYTES = 128, MOST_RANK = 5, SWIZZLE_128 = 3;

// The hardware's layout is not public. As in `tensormap.replace`, the rank is one less.
struct TensorMap {
  u64 address, strides[MOST_RANK - 1];
  u32 sizes[MOST_RANK], box[MOST_RANK], element_strides[MOST_RANK];
  u32 last_axis, type, interleave, swizzle, fill, padding[2];
};
static_assert(sizeof(TensorMap) == MAP_BYTES);

u32 shared_address(Warp& warp, const Operand& operand, int lane) {
  return warp[operand.registers.at(0)][lane] + operand.offset;
}

void require_modifiers(Instruction& instruction, std::initializer_list<const char*> modifiers) {
  for (const char* modifier : modifiers)
    if (!instruction.take(modifier)) throw Fault(std::string("no ") + modifier);
}

Step mbarrier(Instruction& instruction) {
  std::string kind = instruction.take_any({"init", "arrive", "try_wait"});
  if (instruction.take_any({"shared", "shared::cta"}).empty() || !instruction.take("b64")) return {};
  Operand address = instruction.operands.at(kind != "init");
  if (kind == "init")
    return [=, count = instruction.reg(1)](Warp& warp, Lanes lanes) {
      for_lanes(lanes, [&](int lane) {
        warp.shared.init_mbarrier(shared_address(warp, address, lane), warp[count][lane]);
      });
    };
  if (kind == "arrive") {
    int bytes = instruction.take("expect_tx") ? instruction.reg(2) : -1;
    if (instruction.reg(0) != SINK || instruction.operands.size() != 2u + (bytes >= 0)) return {};
    return [=](Warp& warp, Lanes lanes) {
      for_lanes(lanes, [&](int lane) {
        u32 expected = bytes < 0 ? 0 : warp[bytes][lane];
        warp.shared.arrive(warp.first_thread + lane, shared_address(warp, address, lane), expected);
      });
    };
  }
  if (kind.empty() || !instruction.take("parity")) return {};
  return [=, done = instruction.reg(0), parity = instruction.reg(2)](Warp& warp, Lanes lanes) {
    for_lanes(lanes, [&](int lane) {
      u32 at = shared_address(warp, address, lane);
      warp[done][lane] = warp.shared.try_wait(warp.first_thread + lane, at, warp[parity][lane]);
      warp.is_spinning |= !warp[done][lane];
    });
  };
}

Step replace_field(Instruction& instruction) {
  struct Field {
    size_t offset, bytes, count;
  };
#define FIELD(member, bytes) {offsetof(TensorMap, member), bytes, sizeof TensorMap::member / bytes}
  static const std::map<std::string, Field> fields = {
      {"global_address", FIELD(address, 8)}, {"global_stride", FIELD(strides, 8)},
      {"global_dim", FIELD(sizes, 4)},       {"box_dim", FIELD(box, 4)},
      {"rank", FIELD(last_axis, 4)},         {"element_stride", FIELD(element_strides, 4)},
      {"elemtype", FIELD(type, 4)},          {"interleave_layout", FIELD(interleave, 4)},
      {"swizzle_mode", FIELD(swizzle, 4)},   {"fill_mode", FIELD(fill, 4)}};
  require_modifiers(instruction, {"tile", "shared::cta", "b1024"});
  std::string name = instruction.modifiers.at(0);
  Field field = fields.at(name);
  require_modifiers(instruction, {name.c_str(), field.bytes == 8 ? "b64" : "b32"});
  int axis = field.count > 1 ? instruction.reg(1) : -1, value = instruction.reg(1 + (axis >= 0));
  return [=, map = instruction.operands.at(0)](Warp& warp, Lanes lanes) {
    for_lanes(lanes, [&](int lane) {
      u32 start = shared_address(warp, map, lane), nth = axis < 0 ? 0 : warp[axis][lane];
      if (start % MAP_BYTES || nth >= field.count) throw Fault("a bad field of a tensor map");
      warp.shared.write(warp.first_thread + lane, start + field.offset + nth * field.bytes,
                        field.bytes, &warp[value][lane]);
    });
  };
}

Step publish_map(Instruction& instruction) {
  require_modifiers(instruction, {"cp_fenceproxy", "global", "shared::cta", "tensormap::generic",
                                  "release", "gpu", "sync", "aligned"});
  Operand target = instruction.operands.at(0), source = instruction.operands.at(1);
  return [=](Warp& warp, Lanes lanes) {
    require_whole_warp(lanes);
    u64 start = warp[target.registers[0]][0] + target.offset, words[WARP];
    if (start % MAP_BYTES) throw Fault("a misaligned tensor map");
    for (int lane = 0; lane < WARP; lane++) words[lane] = start + 4 * lane;
    warp.launch.global.request(words, lanes, 4, true);
    for (int lane = 0; lane < WARP; lane++)
      warp.shared.read(warp.first_thread + lane, shared_address(warp, source, 0) + 4 * lane, 4,
                       (void*)words[lane]);
    warp.tensor_maps.erase(start);
  };
}

// "Tiled Mode" and "Swizzling Modes" in the PTX ISA. What lies outside the tensor reads as zero.
std::vector<u8> box_of(Warp& warp, const TensorMap& map, const std::vector<i64>& corner) {
  static const std::map<u32, int> element_bytes = {{0, 1}, {1, 2}, {6, 2}};  // u8, u16 and f16.
  int rank = corner.size(), bytes = element_bytes.count(map.type) ? element_bytes.at(map.type) : 0;
  if (map.box[0] * bytes != ROW_BYTES || map.swizzle != SWIZZLE_128 || map.interleave || map.fill)
    throw Fault("the stand-in copies only rows of 128 bytes, under that swizzle");
  u32 rows = 1;
  bool is_valid = int(map.last_axis) + 1 == rank && map.address % 16 == 0;
  for (int axis = 0; axis < rank; axis++) {
    is_valid &= map.sizes[axis] && map.box[axis] - 1 < 256 && map.element_strides[axis] == 1;
    is_valid &= !axis || (map.strides[axis - 1] % 16 == 0 && map.strides[axis - 1] >> 40 == 0);
    rows *= axis ? map.box[axis] : 1;
  }
  if (!is_valid || corner[0] < 0 || corner[0] * bytes % 16) throw Fault("a bad tensor map");
  std::vector<u8> content(rows * ROW_BYTES);
  for (u32 row = 0; row < rows; row++) {
    u64 start = map.address + corner[0] * bytes, chunks[WARP];
    i64 count = std::min<i64>((map.sizes[0] - corner[0]) * bytes, ROW_BYTES);
    for (u32 axis = 1, rest = row; int(axis) < rank; rest /= map.box[axis++]) {
      i64 at = corner[axis] + rest % map.box[axis];
      start += at * map.strides[axis - 1];
      if (at < 0 || at >= map.sizes[axis]) count = 0;
    }
    if (count <= 0) continue;
    for (int chunk = 0; chunk < 8; chunk++) chunks[chunk] = start + 16 * chunk;
    warp.launch.global.request(chunks, (1u << (count + 15) / 16) - 1, 16, false);
    for (int at = 0; at < count; at += 16)
      std::memcpy(&content[row * ROW_BYTES + (at ^ row % 8 * 16)], (u8*)start + at,
                  std::min<i64>(count - at, 16));
  }
  return content;
}

Step load_box(Instruction& instruction) {
  require_modifiers(instruction, {"async", "tensor", "shared::cluster", "global",
                                  "mbarrier::complete_tx::bytes"});
  instruction.take("tile"), instruction.take("L2::cache_hint");
  std::vector<Operand> operands = instruction.operands;
  std::vector<int> source = operands.at(1).registers;
  if (!instruction.take(std::to_string(source.size() - 1) + "d")) throw Fault("a wrong rank");
  return [=](Warp& warp, Lanes lanes) {
    for_lanes(lanes, [&](int lane) {
      u64 map = warp[source[0]][lane];
      u32 target = shared_address(warp, operands[0], lane);
      if (!warp.tensor_maps.count(map)) throw Fault("no fence between a tensor map and its use");
      if (target % (8 * ROW_BYTES)) throw Fault("a start inside the swizzle's pattern");
      std::vector<i64> corner;
      for (size_t i = 1; i < source.size(); i++) corner.push_back(int32_t(warp[source[i]][lane]));
      warp.shared.start_bulk_copy(warp.first_thread + lane, target,
                                  box_of(warp, *(TensorMap*)map, corner),
                                  shared_address(warp, operands.at(2), lane));
    });
  };
}

}  // namespace

Step decode_pipeline(Instruction& instruction) {
  const std::string& opcode = instruction.opcode;
  if (opcode == "mbarrier") return mbarrier(instruction);
  if (opcode == "cp" && instruction.take("bulk")) return load_box(instruction);
  if (opcode == "tensormap")
    return instruction.take("replace") ? replace_field(instruction) : publish_map(instruction);
  if (opcode != "fence" || !instruction.take("tensormap::generic")) return {};
  require_modifiers(instruction, {"proxy", "acquire", "gpu"});
  return [map = instruction.operands.at(0)](Warp& warp, Lanes lanes) {
    for_lanes(lanes, [&](int i) { warp.tensor_maps.insert(warp[map.registers[0]][i] + map.offset); });
  };
}
