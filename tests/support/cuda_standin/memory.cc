#include "memory.h"

#include <algorithm>
#include <utility>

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
  mbarriers.clear(), chunks.clear();
}

SharedMemory::History* SharedMemory::checked(u64 address, int bytes) {
  if (address % bytes) throw Fault("a misaligned access to shared memory");
  if (address >= data.size() || address + bytes > data.size())
    throw Fault("an access outside shared memory");
  for (int i = 0; i < bytes; i++)
    if (history[address + i].in_flight) throw Fault("no wait for the cp.async or TMA to this address");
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
  if (chunks.empty()) return;
  Chunk& chunk = chunks[address / 16];
  chunk.read[thread / WARP] = now;
  if (chunk.delivery && chunk.landed >= block_synced &&
      chunk.delivery->phases_seen[thread / WARP] <= chunk.phase)
    throw Fault("no wait for the mbarrier of the TMA to this address");
}

void SharedMemory::read_by_proxy(u32 thread, u64 address, int bytes, void* into) {
  read(thread, address, bytes, into);
  if (!chunks.empty() && chunks[address / 16].delivery) return;  // TMA is of the same proxy.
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
  if (!chunks.empty()) chunks[address / 16].delivery = nullptr;
}

void SharedMemory::reserve(u32 thread, u64 address, int bytes) {
  write(thread, address, bytes, nullptr);
  for (int i = 0; i < bytes; i++) history[address + i].in_flight = true;
}

void SharedMemory::land(u32 thread, u64 address, int bytes, const void* from) {
  for (int i = 0; i < bytes; i++) history[address + i].in_flight = false;
  write(thread, address, bytes, from);
}

void SharedMemory::init_mbarrier(u32 address, u32 count) {
  checked(address, 8);
  chunks.resize(data.size() / 16 + 1);
  mbarriers[address] = {count, count, 0, now};
}

SharedMemory::Mbarrier& SharedMemory::mbarrier_at(u32 address) {
  auto found = mbarriers.find(address);
  if (found == mbarriers.end() || found->second.initialized >= block_synced)
    throw Fault("no barrier between an mbarrier's initialization and its use");
  return found->second;
}

void SharedMemory::complete_if_ready(Mbarrier& mbarrier) {
  mbarrier_events++;
  if (mbarrier.pending || mbarrier.bytes) return;
  mbarrier.phases++, mbarrier.pending = mbarrier.count, mbarrier.released = mbarrier.arrived;
}

void SharedMemory::arrive(u32 thread, u32 address, u32 expected_bytes) {
  Mbarrier& mbarrier = mbarrier_at(address);
  if (!mbarrier.pending) throw Fault("more arrivals than an mbarrier expects");
  mbarrier.pending--, mbarrier.bytes += expected_bytes, mbarrier.arrived[thread / WARP] = ++now;
  complete_if_ready(mbarrier);
}

// A copy lands as late as PTX allows: when a thread waits for it.
bool SharedMemory::try_wait(u32 thread, u32 address, u32 parity) {
  Mbarrier& mbarrier = mbarrier_at(address);
  if (mbarrier.phases % 2 == parity % 2 && !mbarrier.copies.empty()) {
    for (auto& [start, content] : std::exchange(mbarrier.copies, {})) {
      std::copy(content.begin(), content.end(), &data[start]);
      std::fill_n(&history[start], content.size(), History{});
      std::fill_n(&chunks[start / 16], content.size() / 16, Chunk{{}, &mbarrier, mbarrier.phases, now});
      mbarrier.bytes -= content.size();
    }
    complete_if_ready(mbarrier);
  }
  if (mbarrier.phases % 2 == parity % 2) return false;
  mbarrier.phases_seen[thread / WARP] = mbarrier.phases;
  Clock& own = known[thread / WARP];
  for (int warp = 0; warp < 32; warp++) own[warp] = std::max(own[warp], mbarrier.released[warp]);
  return true;
}

void SharedMemory::start_bulk_copy(u32 thread, u32 address, std::vector<u8> content, u32 mbarrier) {
  Mbarrier& own = mbarrier_at(mbarrier);
  for (u32 at = address; at < address + content.size(); at += 16) {
    History* past = checked(at, 16);
    for (int warp = 0; warp < 32; warp++)
      if (chunks[at / 16].read[warp] >= std::max(block_synced, known[thread / WARP][warp]))
        throw Fault("no wait between a read of shared memory and a TMA over it");
    for (int i = 0; i < 16; i++) {
      if (past[i].written.time >= block_synced)
        throw Fault("no barrier between a write to shared memory and a TMA over it");
      past[i].in_flight = true;
    }
  }
  own.copies.push_back({address, std::move(content)});
  mbarrier_events++;
}

bool SharedMemory::has_bulk_copies() const {
  return std::any_of(mbarriers.begin(), mbarriers.end(),
                     [](auto& entry) { return !entry.second.copies.empty(); });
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
