// The simulated GPU's memory, and what torch asks of any device: a guard and hooks.
#pragma once

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/core/Tensor.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/impl/alloc_cpu.h>

#include <cstring>
#include <map>
#include <mutex>

namespace sim {

constexpr auto kType = c10::DeviceType::PrivateUse1;
constexpr c10::DeviceIndex kDevices = 8;
constexpr int kPoison = 0xFF;  // NaN in every floating-point type

inline thread_local c10::DeviceIndex current_index = 0;

// Tensors are freed until the process ends, so the objects that free them are never destroyed.
template <class T>
T& immortal() {
  static auto* object = new T();
  return *object;
}

class DeviceMemory final : public c10::DeviceAllocator {
 public:
  c10::DataPtr allocate(size_t size) override {
    auto* block = new Block{c10::alloc_cpu(size), static_cast<int64_t>(size), current_index};
    if (size) std::memset(block->data, kPoison, size);
    count(block->device, block->size);
    return {block->data, block, release, {kType, block->device}};
  }
  void copy_data(void* to, const void* from, size_t size) const override {
    default_copy_data(to, from, size);
  }
  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex device) override {
    std::lock_guard lock(mutex_);
    c10::CachingDeviceAllocator::DeviceStats stats;
    stats.allocated_bytes[0] = stats.reserved_bytes[0] = bytes_.at(device);
    return stats;
  }
  void resetPeakStats(c10::DeviceIndex device) override {
    std::lock_guard lock(mutex_);
    bytes_.at(device).reset_peak();
  }
  void resetAccumulatedStats(c10::DeviceIndex device) override {
    std::lock_guard lock(mutex_);
    bytes_.at(device).reset_accumulated();
  }
  bool initialized() override { return true; }
  void emptyCache(c10::MempoolId_t) override {}
  void recordStream(const c10::DataPtr&, c10::Stream) override {}

 private:
  struct Block {
    void* data;
    int64_t size;
    c10::DeviceIndex device;
  };

  static void release(void* context) {
    std::unique_ptr<Block> block(static_cast<Block*>(context));
    immortal<DeviceMemory>().count(block->device, -block->size);
    c10::free_cpu(block->data);
  }
  void count(c10::DeviceIndex device, int64_t change) {
    std::lock_guard lock(mutex_);
    change < 0 ? bytes_.at(device).decrease(-change) : bytes_.at(device).increase(change);
  }

  std::mutex mutex_;
  std::array<c10::CachingAllocator::Stat, kDevices> bytes_;
};

// Host memory that counts as pinned: what this allocator hands out, and what was registered.
class PinnedMemory final : public c10::Allocator {
 public:
  c10::DataPtr allocate(size_t size) override {
    size = std::max<size_t>(size, 1);
    void* data = std::memset(c10::alloc_cpu(size), kPoison, size);
    add(reinterpret_cast<uintptr_t>(data), size);
    return {data, data, release, c10::kCPU};
  }
  void copy_data(void* to, const void* from, size_t size) const override {
    default_copy_data(to, from, size);
  }
  bool add(uintptr_t start, size_t size) {
    std::lock_guard lock(mutex_);
    return starts_by_end_.emplace(start + size, start).second;
  }
  bool remove(uintptr_t start) {
    std::lock_guard lock(mutex_);
    auto range = starts_by_end_.upper_bound(start);
    if (range == starts_by_end_.end() || range->second != start) return false;
    starts_by_end_.erase(range);
    return true;
  }
  bool contains(const void* data) {
    std::lock_guard lock(mutex_);
    auto address = reinterpret_cast<uintptr_t>(data);
    auto range = starts_by_end_.upper_bound(address);
    return range != starts_by_end_.end() && range->second <= address;
  }

 private:
  static void release(void* data) {
    immortal<PinnedMemory>().remove(reinterpret_cast<uintptr_t>(data));
    c10::free_cpu(data);
  }

  std::mutex mutex_;
  std::map<uintptr_t, uintptr_t> starts_by_end_;
};

// Non-blocking copies to pinned memory. Their data arrives only when the host waits for the device.
class PendingCopies {
 public:
  void add(const at::Tensor& from, const at::Tensor& to) {
    Copy copy{from.clone(), to.detach()};
    std::lock_guard lock(mutex_);
    copies_.push_back(std::move(copy));
  }
  void finish() {
    std::vector<Copy> done;  // freed after the lock, since freeing a tensor can take the GIL
    std::lock_guard lock(mutex_);
    done.swap(copies_);
    for (auto& copy : done) copy.to.tensor_data().copy_(copy.from);
  }

 private:
  struct Copy {
    at::Tensor from, to;
  };
  std::mutex mutex_;
  std::vector<Copy> copies_;
};

inline void synchronize() { immortal<PendingCopies>().finish(); }

// Each device has one stream, on which work is done as soon as it is queued.
struct Guard final : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return kType; }
  c10::DeviceIndex deviceCount() const noexcept override { return kDevices; }
  c10::Device getDevice() const override { return {kType, current_index}; }
  void setDevice(c10::Device device) const override {
    TORCH_CHECK(device.index() < kDevices, "invalid device ordinal: ", device);
    uncheckedSetDevice(device);
  }
  void uncheckedSetDevice(c10::Device device) const noexcept override {
    if (device.has_index()) current_index = device.index();
  }
  c10::Device exchangeDevice(c10::Device device) const override {
    auto before = getDevice();
    setDevice(device);
    return before;
  }

  c10::Stream getStream(c10::Device device) const override {
    return c10::Stream(c10::Stream::DEFAULT, device.has_index() ? device : getDevice());
  }
  c10::Stream getDefaultStream(c10::Device device) const override { return getStream(device); }
  c10::Stream getNewStream(c10::Device device, int) const override { return getStream(device); }
  c10::Stream getStreamFromGlobalPool(c10::Device device, bool) const override {
    return getStream(device);
  }
  c10::Stream exchangeStream(c10::Stream stream) const override { return stream; }

  // torch 2.16 does not wait for an event whose handle is null. Nothing reads the handle.
  void record(void** event, const c10::Stream&, c10::DeviceIndex, c10::EventFlag) const override {
    *event = &immortal<PendingCopies>();
  }
  void block(void*, const c10::Stream&) const override {}
  void synchronizeDevice(c10::DeviceIndex) const override { synchronize(); }
  void synchronizeStream(const c10::Stream&) const override { synchronize(); }
  void synchronizeEvent(void*) const override { synchronize(); }
  bool queryStream(const c10::Stream&) const override { return synchronize(), true; }
  bool queryEvent(void*) const override { return synchronize(), true; }
};

inline void resize_storage(const c10::Storage& storage, size_t size) {
  c10::DeviceGuard guard(storage.device());
  auto data = immortal<DeviceMemory>().allocate(size);
  if (auto kept = std::min(size, storage.nbytes())) std::memcpy(data.get(), storage.data(), kept);
  storage.set_data_ptr_noswap(std::move(data));
  storage.set_nbytes(size);
}

struct Hooks final : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  bool isPinnedPtr(const void* data) const override {
    return immortal<PinnedMemory>().contains(data);
  }
  c10::Allocator* getPinnedMemoryAllocator() const override { return &immortal<PinnedMemory>(); }
  const at::Generator& getDefaultGenerator(c10::DeviceIndex) const override {
    return at::detail::getDefaultCPUGenerator();
  }
  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t size) const override {
    resize_storage(storage, size);
  }
};

}  // namespace sim
