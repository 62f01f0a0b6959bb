// The state of a launch. A warp runs each instruction for all of its active threads at once.
#pragma once

#include <array>
#include <set>

#include "memory.h"

struct Launch {
  const Kernel& kernel;
  std::array<u32, 3> grid, block;
  u32 dynamic_shared_bytes;
  std::vector<u8> parameters;
  GlobalMemory global;

  // Counted in instructions of a whole warp.
  std::vector<u64> executed = {}, bank_conflicts = {};  // By position in the code.

  void run();
  std::string report() const;  // As JSON.
};

struct Warp {
  // A `cp.async` that has not been waited for.
  struct Copy {
    u32 address, bytes, lane;
    u64 group;
    u8 data[16];
  };
  // Of a `wgmma` that has not been waited for.
  struct Read {
    u32 address;
    u64 group;
  };
  // Threads that a branch has parted from the others.
  struct Path {
    int at, rejoin;
    Lanes lanes;
  };

  Launch& launch;
  SharedMemory& shared;
  u32 first_thread;
  std::vector<u64> file = {};  // Registers.
  std::vector<u8> local = {};
  std::vector<Path> paths = {};
  Lanes alive = 0;
  int at = 0;  // The instruction that is running.
  std::vector<Copy> copies = {};
  std::array<u64, WARP> committed_groups = {};
  std::vector<Read> reads = {};
  u64 committed_products = 0;
  std::map<int, u64> unsettled = {};  // The registers that a `wgmma` is still writing, and its group.
  std::set<u64> tensor_maps = {};     // Those that it has acquired.
  bool is_spinning = false;           // Whether its last instruction found an mbarrier incomplete.

  u64* operator[](int index) { return &file[size_t(index) * WARP]; }
};

template <class Each>
void for_lanes(Lanes lanes, Each each) {
  if (lanes == ~0u)
    for (int lane = 0; lane < WARP; lane++) each(lane);
  else
    for (; lanes; lanes &= lanes - 1) each(__builtin_ctz(lanes));
}

// Refuses an instruction that touches a register which a `wgmma` is still writing.
void require_settled(Warp& warp, const Instruction& instruction);

inline void require_whole_warp(Lanes lanes) {
  if (lanes != ~0u) throw Fault("only part of a warp reached an instruction that needs all of it");
}
