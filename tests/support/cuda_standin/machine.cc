// Runs blocks one by one, and a block's warps in turn from barrier to barrier.
#include "machine.h"

#include <sstream>
#include <utility>

namespace {

constexpr int FINISHED = -1, SPINNING = -2;
constexpr u64 POISON = 0x7FF8DEAD7FC1FFFF;  // A NaN of every width.

Lanes guarded(Warp& warp, const Instruction& instruction, Lanes lanes) {
  if (instruction.guard < 0) return lanes;
  Lanes set = 0;
  const u64* guard = warp[instruction.guard];
  for (int lane = 0; lane < WARP; lane++) set |= Lanes(guard[lane] & 1) << lane;
  return lanes & (instruction.guard_negated ? ~set : set);
}

// Returns the barrier that the warp has reached.
int advance(Warp& warp) {
  while (!warp.paths.empty()) {
    Warp::Path& path = warp.paths.back();
    Lanes active = path.lanes & warp.alive;
    if (!active || path.at == path.rejoin) {
      warp.paths.pop_back();
      continue;
    }
    const Instruction& instruction = warp.launch.kernel.code[warp.at = path.at++];
    Lanes lanes = guarded(warp, instruction, active);
    warp.launch.executed[warp.at]++;
    if (!lanes) continue;
    switch (instruction.flow) {
      case Instruction::NEXT:
        if (!warp.unsettled.empty()) require_settled(warp, instruction);
        instruction.step(warp, lanes);
        if (std::exchange(warp.is_spinning, false)) return SPINNING;
        break;
      case Instruction::EXIT:
        warp.alive &= ~lanes;
        break;
      case Instruction::BARRIER:
        if (lanes != warp.alive) throw Fault("only part of a warp reached a barrier");
        return warp.at;
      case Instruction::BRANCH:
        if (lanes == active) {
          path.at = instruction.target;
          break;
        }
        path.at = instruction.rejoin;
        if (path.at == path.rejoin) warp.paths.pop_back();
        warp.paths.push_back({warp.at + 1, instruction.rejoin, active & ~lanes});
        warp.paths.push_back({instruction.target, instruction.rejoin, lanes});
    }
  }
  return FINISHED;
}

[[noreturn]] void locate(Warp& warp, const std::string& what) {
  std::ostringstream text;
  text << what << ", at `" << warp.launch.kernel.code[warp.at].text << "` in "
       << warp.launch.kernel.name << ", block " << warp[CTAID][0] << ", warp "
       << warp.first_thread / WARP;
  throw Fault(text.str());
}

// Each warp runs as far ahead as it may, so that a missing wait shows. Returns their barrier.
int run_to_barrier(std::vector<Warp>& warps, SharedMemory& shared) {
  std::vector<int> reached(warps.size(), SPINNING);
  for (Warp* spinning = &warps[0]; spinning;) {
    u64 events = shared.mbarrier_events;
    spinning = nullptr;
    for (size_t i = 0; i < warps.size(); i++) {
      try {
        if (reached[i] == SPINNING) reached[i] = advance(warps[i]);
      } catch (const Fault& fault) {
        locate(warps[i], fault.what());
      }
      if (reached[i] == SPINNING) spinning = &warps[i];
    }
    if (spinning && events == shared.mbarrier_events) locate(*spinning, "a wait that never ends");
  }
  for (size_t i = 1; i < warps.size(); i++)
    if (reached[i] != reached[0])
      locate(warps[i], "the warps of a block did not reach the same barrier");
  return reached[0];
}

void spread(Warp& warp, int first, int lane, u64 number, const std::array<u32, 3>& sizes) {
  for (int axis = 0; axis < 3; number /= sizes[axis++])
    warp[first + axis][lane] = number % sizes[axis], warp[first + 3 + axis][lane] = sizes[axis];
}

}  // namespace

void Launch::run() {
  executed.resize(kernel.code.size()), bank_conflicts.resize(kernel.code.size());
  u32 threads = block[0] * block[1] * block[2];
  SharedMemory shared(kernel.static_shared_bytes + dynamic_shared_bytes);
  std::vector<Warp> warps;
  for (u32 first = 0; first < threads; first += WARP) {
    Warp& warp = warps.emplace_back(Warp{*this, shared, first});
    warp.file.assign(size_t(kernel.registers) * WARP, POISON);
    warp.local.assign(size_t(kernel.local_bytes) * WARP, 0xFF);
    for (auto [index, value] : kernel.constants) std::fill_n(warp[index], WARP, value);
    for (int lane = 0; lane < WARP; lane++)
      spread(warp, TID, lane, first + lane, block), warp[LANEID][lane] = lane;
  }
  // Last block first, since no kernel may rely on their order.
  for (u64 number = u64(grid[0]) * grid[1] * grid[2]; number--;) {
    shared.reset();
    for (Warp& warp : warps) {
      for (int lane = 0; lane < WARP; lane++) spread(warp, CTAID, lane, number, grid);
      u32 count = threads - warp.first_thread;
      warp.alive = count >= WARP ? ~0u : (1u << count) - 1;
      warp.paths = {{0, -1, warp.alive}};
      warp.copies.clear(), warp.tensor_maps.clear();
    }
    while (run_to_barrier(warps, shared) != FINISHED) shared.barrier();
    shared.barrier();
    if (shared.has_bulk_copies()) throw Fault("no wait for a TMA");
    for (Warp& warp : warps)
      if (!warp.reads.empty()) throw Fault("no wait for a wgmma");
  }
}

std::string Launch::report() const {
  std::ostringstream json;
  json << "{\"kernel\": \"" << kernel.name << "\", \"blocks\": " << u64(grid[0]) * grid[1] * grid[2]
       << ", \"threads\": " << block[0] * block[1] * block[2]
       << ", \"shared_bytes\": " << kernel.static_shared_bytes + dynamic_shared_bytes;
  for (auto [name, traffic] : {std::pair{"loads", global.loads}, {"stores", global.stores}})
    json << ", \"" << name << "\": {\"sectors\": " << traffic.sectors
         << ", \"least_sectors\": " << (traffic.bytes + SECTOR - 1) / SECTOR
         << ", \"distinct_sectors\": " << traffic.distinct_sectors
         << ", \"bytes\": " << traffic.bytes << ", \"wide_bytes\": " << traffic.wide_bytes << "}";
  for (bool main_loop : {false, true}) {
    std::map<std::string, u64> kinds;
    u64 conflicts = 0;
    for (size_t at = 0; at < kernel.code.size(); at++) {
      if (!executed[at] || (main_loop && !kernel.code[at].in_main_loop)) continue;
      kinds[kernel.code[at].opcode] += executed[at];
      conflicts += bank_conflicts[at];
    }
    const char* prefix = main_loop ? "main_loop_" : "";
    json << ", \"" << prefix << "bank_conflicts\": " << conflicts << ", \"" << prefix
         << "instructions\": {";
    for (auto& [kind, count] : kinds)
      json << (kind == kinds.begin()->first ? "\"" : ", \"") << kind << "\": " << count;
    json << "}";
  }
  return json.str() + "}";
}
