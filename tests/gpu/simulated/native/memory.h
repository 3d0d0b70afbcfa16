// The device's caching allocator with its private pools, and pinned host memory.
#pragma once

#include <c10/core/CachingDeviceAllocator.h>
#include <sys/mman.h>

#include <cstring>
#include <optional>

#include "state.h"

namespace simulated {

constexpr size_t kCapacity = size_t(16) << 30;
constexpr size_t kGranule = 512;
constexpr int kPoison = 0xFF;  // NaN in every floating type, and -1 in the signed integers

// A range of addresses. It gives out the best fit, and merges free neighbours.
struct Pool {
  char* base = static_cast<char*>(mmap(
      nullptr, kCapacity, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
  size_t reserved = 0;
  size_t allocated = 0;
  int users = 0;  // graphs and MemPools
  std::map<char*, size_t> gaps;

  ~Pool() { munmap(base, kCapacity); }

  char* take(size_t size) {
    auto best = gaps.end();
    for (auto gap = gaps.begin(); gap != gaps.end(); ++gap)
      if (gap->second >= size && (best == gaps.end() || gap->second < best->second)) best = gap;
    allocated += size;
    if (best == gaps.end()) {
      size_t start = reserved;
      trim();
      char* address = base + reserved;
      reserved += size;
      std::memset(base + start, kPoison, reserved - start);
      return address;
    }
    auto [address, room] = *best;
    gaps.erase(best);
    if (room > size) gaps[address + size] = room - size;
    return address;
  }

  void give_back(char* address, size_t size) {
    allocated -= size;
    if (auto next = gaps.find(address + size); next != gaps.end()) {
      size += next->second;
      gaps.erase(next);
    }
    auto gap = gaps.emplace(address, size).first;
    if (gap == gaps.begin()) return;
    if (auto before = std::prev(gap); before->first + before->second == address) {
      before->second += size;
      gaps.erase(gap);
    }
  }

  void trim() {
    if (gaps.empty()) return;
    auto [address, size] = *gaps.rbegin();
    if (address + size != base + reserved) return;
    reserved -= size;
    gaps.erase(address);
  }
};

class DeviceMemory : public c10::DeviceAllocator {
 public:
  size_t limit = kCapacity;
  static inline thread_local std::optional<PoolId> chosen_pool;

  c10::DataPtr allocate(size_t requested) override;

  void free(char* address) {
    Lock lock(mutex);
    auto [requested, id] = blocks_.at(address);
    blocks_.erase(address);
    // Graphs still compute in a private pool's free blocks, so those keep their contents.
    if (id == kDefault) std::memset(address, kPoison, rounded(requested));
    pools_[id].give_back(address, rounded(requested));
    stats_.allocation[0].decrease(1);
    stats_.allocated_bytes[0].decrease(rounded(requested));
    stats_.requested_bytes[0].decrease(requested);
    drop_if_unused(id);
  }

  // Whether a kernel may touch these bytes.
  bool is_reachable(const char* start, size_t size) {
    Lock lock(mutex);
    if (is_replaying)
      for (auto& [id, pool] : pools_)
        if (id != kDefault && pool.base <= start && start + size <= pool.base + pool.reserved)
          return true;
    auto block = blocks_.upper_bound(const_cast<char*>(start));
    if (block == blocks_.begin()) return false;
    --block;
    return start + size <= block->first + block->second.requested;
  }

  int use_pool(PoolId id, int change) {
    Lock lock(mutex);
    int users = pools_[id].users += change;
    drop_if_unused(id);
    return users;
  }

  void emptyCache(c10::MempoolId_t = {0, 0}) override {
    Lock lock(mutex);
    pools_[kDefault].trim();
    count_reserved();
  }

  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex) override {
    Lock lock(mutex);
    auto stats = stats_;
    stats.active = stats.allocation;
    stats.active_bytes = stats.allocated_bytes;
    return stats;
  }

  void resetPeakStats(c10::DeviceIndex) override {
    Lock lock(mutex);
    for (auto* stat : all_stats()) stat->reset_peak();
  }

  void resetAccumulatedStats(c10::DeviceIndex) override {
    Lock lock(mutex);
    for (auto* stat : all_stats()) stat->reset_accumulated();
  }

  std::pair<size_t, size_t> getMemoryInfo(c10::DeviceIndex) override {
    Lock lock(mutex);
    return {limit - std::min<size_t>(limit, stats_.reserved_bytes[0].current), kCapacity};
  }

  bool initialized() override { return true; }
  void recordStream(const c10::DataPtr&, c10::Stream) override {}
  void copy_data(void* to, const void* from, size_t size) const override {
    std::memcpy(to, from, size);
  }

 private:
  struct Block {
    size_t requested;
    PoolId pool;
  };
  static constexpr PoolId kDefault{0, 0};
  std::map<PoolId, Pool> pools_;
  std::map<char*, Block> blocks_;
  c10::CachingDeviceAllocator::DeviceStats stats_;

  static size_t rounded(size_t size) { return (size + kGranule - 1) / kGranule * kGranule; }

  std::vector<c10::CachingAllocator::Stat*> all_stats() {
    return {&stats_.allocation[0], &stats_.allocated_bytes[0], &stats_.requested_bytes[0],
            &stats_.reserved_bytes[0]};
  }

  // The bytes that an allocation from this pool cannot have.
  size_t taken(PoolId from) {
    size_t total = 0;
    for (auto& [id, pool] : pools_)
      total += id == from || id == kDefault ? pool.allocated : pool.reserved;
    return total;
  }

  void drop_if_unused(PoolId id) {
    if (id == kDefault || pools_[id].users || pools_[id].allocated) return;
    pools_.erase(id);
    count_reserved();
  }

  void count_reserved() {
    int64_t change = -stats_.reserved_bytes[0].current;
    for (auto& [id, pool] : pools_) change += pool.reserved;
    change > 0 ? stats_.reserved_bytes[0].increase(change) : stats_.reserved_bytes[0].decrease(-change);
  }
};

inline auto& memory = *new DeviceMemory;

inline c10::DataPtr DeviceMemory::allocate(size_t requested) {
  if (!requested) return {nullptr, kGpu};
  Lock lock(mutex);
  PoolId id = is_capturing() ? capture->pool : chosen_pool.value_or(kDefault);
  size_t size = rounded(requested);
  bool fits = taken(id) + size <= limit && pools_[id].reserved + size <= kCapacity;
  stats_.num_ooms += !fits;
  TORCH_CHECK_WITH(OutOfMemoryError, fits, "CUDA out of memory. Tried to allocate ", size,
                   " bytes, with ", taken(id), " of ", limit, " in use.");
  char* address = pools_[id].take(size);
  blocks_[address] = {requested, id};
  stats_.allocation[0].increase(1);
  stats_.allocated_bytes[0].increase(size);
  stats_.requested_bytes[0].increase(requested);
  count_reserved();
  return {address, address, [](void* block) { memory.free(static_cast<char*>(block)); }, kGpu};
}

class PinnedMemory : public c10::Allocator {
 public:
  c10::DataPtr allocate(size_t size) override {
    Lock lock(mutex);
    char* address = static_cast<char*>(std::aligned_alloc(kGranule, (size / kGranule + 1) * kGranule));
    blocks_[address] = size;
    return {address, address, &release, c10::Device(c10::kCPU)};
  }

  static bool holds(const void* pointer) {
    Lock lock(mutex);
    auto block = blocks_.upper_bound(static_cast<const char*>(pointer));
    if (block == blocks_.begin()) return false;
    --block;
    return pointer <= block->first + block->second;
  }

  void copy_data(void* to, const void* from, size_t size) const override {
    std::memcpy(to, from, size);
  }

 private:
  static inline auto& blocks_ = *new std::map<const char*, size_t>;

  static void release(void* address) {
    Lock lock(mutex);
    blocks_.erase(static_cast<char*>(address));
    std::free(address);
  }
};

inline auto& pinned_memory = *new PinnedMemory;

}  // namespace simulated
