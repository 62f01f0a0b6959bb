// Global and shared memory, with the checks and counts of each access.
#pragma once

#include <array>

#include "ptx.h"

constexpr int SECTOR = 32;
constexpr int EVERY_DEVICE = -1;

struct Allocation {
  u64 bytes;
  int device;
};
using Allocations = std::map<u64, Allocation>;  // By address.

// The allocation that holds all of these bytes, or the end.
Allocations::const_iterator holder_of(const Allocations& allocations, u64 address, u64 bytes);

struct Traffic {
  u64 sectors = 0;           // Summed over the requests of each warp.
  u64 distinct_sectors = 0;  // Over the whole launch.
  u64 bytes = 0;             // Where threads ask for the same address at once, it counts once.
  u64 wide_bytes = 0;        // Those that moved 16 at a time.
};

class GlobalMemory {
 public:
  GlobalMemory(const Allocations& allocations, int device)
      : allocations(allocations), device(device) {}

  // Checks and counts one request of a warp.
  void request(const u64* addresses, Lanes lanes, int bytes, bool is_store);

  Traffic loads, stores;

 private:
  const Allocations& allocations;
  int device;
  std::map<u64, std::vector<u8>> touched;  // For each allocation, a load and a store bit a sector.
};

// An access is a fault if nothing orders it after another thread's conflicting one.
class SharedMemory {
 public:
  explicit SharedMemory(u32 bytes) : data(bytes), history(bytes) {}

  void reset();
  void barrier() { block_synced = ++now; }
  void warp_barrier(u32 thread) { warp_synced[thread / WARP] = ++now; }
  void proxy_fence(u32 thread) { warp_fenced[thread / WARP] = ++now; }

  // As `wgmma` does, which sees a write only once its thread has fenced.
  void read_by_proxy(u32 thread, u64 address, int bytes, void* into);
  void read(u32 thread, u64 address, int bytes, void* into);
  void write(u32 thread, u64 address, int bytes, const void* from);
  // Until the `write` that lands it, no thread may touch the target of an asynchronous copy.
  void reserve(u32 thread, u64 address, int bytes);
  void land(u32 thread, u64 address, int bytes, const void* from);

  // An mbarrier orders only what TMA writes: after the reads of the warps that have arrived at one
  // that its thread waited for, and before the reads of the warps that wait for its own.
  void init_mbarrier(u32 address, u32 count);
  void arrive(u32 thread, u32 mbarrier, u32 expected_bytes);
  bool try_wait(u32 thread, u32 mbarrier, u32 parity);
  void start_bulk_copy(u32 thread, u32 address, std::vector<u8> content, u32 mbarrier);
  bool has_bulk_copies() const;

  u64 mbarrier_events = 0;  // While these change, warps that spin are not in a deadlock.

 private:
  using Clock = std::array<u32, 32>;  // For each warp, the time before which its reads are ordered.
  struct Mbarrier {
    u32 count = 0, pending = 0, phases = 0, initialized = 0;
    i64 bytes = 0;  // Expected, less those that have landed.
    Clock arrived = {}, released = {};
    std::array<u32, 32> phases_seen = {};  // By warp.
    std::vector<std::pair<u32, std::vector<u8>>> copies = {};
  };
  struct Chunk {
    Clock read = {};
    const Mbarrier* delivery = nullptr;  // Of the TMA copy that wrote it last.
    u32 phase = 0, landed = 0;
  };

  Mbarrier& mbarrier_at(u32 address);
  void complete_if_ready(Mbarrier& mbarrier);

  std::map<u32, Mbarrier> mbarriers;
  std::vector<Chunk> chunks;  // Of 16 bytes. They are kept only once there is an mbarrier.
  std::array<Clock, 32> known = {};

  struct Access {
    u32 time = 0;
    uint16_t thread = 0, differing = 0;  // The bits in which several readers' numbers differ.
  };
  struct History {
    Access written, read;
    bool in_flight = false;
  };

  History* checked(u64 address, int bytes);
  bool is_ordered(const Access& earlier, u32 thread) const;

  std::vector<u8> data;
  std::vector<History> history;
  u32 now = 1, block_synced = 1, warp_synced[32] = {}, warp_fenced[32] = {};
};

// The passes over shared memory that a warp's request takes, beyond the fewest for its width.
int bank_conflicts(const u64* addresses, Lanes lanes, int bytes);
