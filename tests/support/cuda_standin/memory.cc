#include "memory.h"

#include <algorithm>

#include "machine.h"

Allocations::const_iterator holder_of(const Allocations& allocations, u64 address, u64 bytes) {
  auto found = allocations.upper_bound(address);
  if (found == allocations.begin()) return allocations.end();
  --found;
  u64 offset = address - found->first, size = found->second.bytes;
  return offset <= size && bytes <= size - offset ? found : allocations.end();
}

void GlobalMemory::request(const u64* addresses, Lanes lanes, int bytes, bool is_store) {
  u64 sorted[WARP], *end = sorted;
  for_lanes(lanes, [&](int lane) { *end++ = addresses[lane]; });
  std::sort(sorted, end);
  end = std::unique(sorted, end);
  Traffic& traffic = is_store ? stores : loads;
  traffic.bytes += (end - sorted) * bytes;
  traffic.wide_bytes += (end - sorted) * (bytes == 16 ? bytes : 0);
  u64 first = 0, last = 0;
  u8* marks = nullptr;
  for (const u64* address = sorted; address != end; address++) {
    if (*address % bytes) throw Fault("a misaligned access to global memory");
    if (!marks || *address > last) {
      auto holder = holder_of(allocations, *address, bytes);
      if (holder == allocations.end()) throw Fault("an access outside global memory");
      if (holder->second.device != device && holder->second.device != EVERY_DEVICE)
        throw Fault("an access to the memory of another device");
      first = holder->first, last = first + holder->second.bytes - bytes;
      marks = touched.try_emplace(first, holder->second.bytes / SECTOR + 2).first->second.data();
    }
    if (address != sorted && *address / SECTOR == address[-1] / SECTOR) continue;
    u8& mark = marks[*address / SECTOR - first / SECTOR];
    traffic.sectors++;
    traffic.distinct_sectors += !(mark >> is_store & 1);
    mark |= 1 << is_store;
  }
}

void SharedMemory::reset() {
  std::fill(data.begin(), data.end(), 0xFF);  // NaNs, so that a read before any write shows.
  std::fill(history.begin(), history.end(), History{});
}

SharedMemory::History* SharedMemory::checked(u64 address, int bytes) {
  if (address % bytes) throw Fault("a misaligned access to shared memory");
  if (address >= data.size() || address + bytes > data.size())
    throw Fault("an access outside shared memory");
  for (int i = 0; i < bytes; i++)
    if (history[address + i].in_flight) throw Fault("no wait for the cp.async to this address");
  return &history[address];
}

bool SharedMemory::is_ordered(const Access& earlier, u32 thread) const {
  u32 differing = earlier.differing | (earlier.thread ^ thread);
  return earlier.time < block_synced || !differing ||
         (differing < WARP && earlier.time < warp_synced[thread / WARP]);
}

void SharedMemory::read(u32 thread, u64 address, int bytes, void* into) {
  History* past = checked(address, bytes);
  for (int i = 0; i < bytes; i++) {
    if (!is_ordered(past[i].written, thread))
      throw Fault("no barrier between a write to shared memory and another thread's read");
    Access& read = past[i].read;
    u32 differing = read.time < block_synced ? 0 : read.differing | (read.thread ^ thread);
    read = {now, uint16_t(thread), uint16_t(differing)};
  }
  std::memcpy(into, &data[address], bytes);
}

void SharedMemory::read_by_proxy(u32 thread, u64 address, int bytes, void* into) {
  read(thread, address, bytes, into);
  for (int i = 0; i < bytes; i++)
    if (const Access& written = history[address + i].written;
        written.time >= warp_fenced[written.thread / WARP])
      throw Fault("no fence between a write to shared memory and a wgmma");
}

void SharedMemory::write(u32 thread, u64 address, int bytes, const void* from) {
  History* past = checked(address, bytes);
  bool changes = !from || std::memcmp(from, &data[address], bytes);
  for (int i = 0; i < bytes; i++) {
    if (!is_ordered(past[i].read, thread))
      throw Fault("no barrier between a read of shared memory and another thread's write");
    if (changes && !is_ordered(past[i].written, thread))
      throw Fault("no barrier between two threads' writes to shared memory");
    past[i].written = {now, uint16_t(thread), 0};
  }
  if (from) std::memcpy(&data[address], from, bytes);
}

void SharedMemory::reserve(u32 thread, u64 address, int bytes) {
  write(thread, address, bytes, nullptr);
  for (int i = 0; i < bytes; i++) history[address + i].in_flight = true;
}

void SharedMemory::land(u32 thread, u64 address, int bytes, const void* from) {
  for (int i = 0; i < bytes; i++) history[address + i].in_flight = false;
  write(thread, address, bytes, from);
}

int bank_conflicts(const u64* addresses, Lanes lanes, int bytes) {
  // One pass serves 128 bytes, so wide accesses go by half or quarter warps.
  int width = std::max(bytes, 4), together = 128 / width, conflicts = 0;
  for (int first = 0; first < WARP; first += together) {
    u64 places[WARP], *end = places;
    for (int lane = first; lane < first + together; lane++)
      if (lanes >> lane & 1) *end++ = addresses[lane] / width;
    std::sort(places, end);
    end = std::unique(places, end);
    int depths[WARP] = {}, passes = 1;
    for (u64* place = places; place != end; place++)
      passes = std::max(passes, ++depths[*place % together]);
    conflicts += passes - 1;
  }
  return conflicts;
}
