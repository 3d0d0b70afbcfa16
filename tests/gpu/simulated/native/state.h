// What all parts of the device share: streams, the capture under way, counters and assertions.
#pragma once

#include <c10/core/Device.h>
#include <c10/util/Exception.h>

#include <functional>
#include <map>
#include <mutex>
#include <set>
#include <string>
#include <thread>
#include <vector>

namespace simulated {

inline const c10::Device kGpu(c10::kCUDA, 0);
inline void* const kPrimaryContext = reinterpret_cast<void*>(0xC0DA);
using Lock = std::lock_guard<std::recursive_mutex>;
using Step = std::function<void()>;
using PoolId = std::pair<uint64_t, uint64_t>;

struct Capture {
  std::set<int64_t> streams;  // the one that began it, and those that have waited for it
  std::thread::id thread;
  bool is_global;
  PoolId pool;
  std::vector<Step> steps;
  bool is_invalid = false;
};

// Tensors are freed until the process ends, so the shared state is never destroyed.
inline auto& mutex = *new std::recursive_mutex;
inline auto& counts = *new std::map<std::string, int64_t>;
inline auto& assertions = *new std::vector<std::string>;
inline Capture* capture = nullptr;

inline thread_local int64_t current_stream = 0;
inline thread_local std::vector<void*> contexts;  // the driver's stack of current contexts
inline thread_local bool is_replaying = false;
inline thread_local bool is_rehearsing = false;  // an operator runs only to show its results' layout

[[noreturn]] inline void fail(int code, const std::string& message) {
  throw c10::AcceleratorError({__func__, __FILE__, __LINE__}, code, "CUDA error: " + message);
}

inline void check_device(c10::Device device) {
  if (device.index() > 0) fail(101, "invalid device ordinal");
}

// CUDA's runtime makes the primary context current when a thread first uses it.
inline void bind_context() {
  if (contexts.empty()) contexts.push_back(kPrimaryContext);
}

inline void count(const std::string& name) {
  Lock lock(mutex);
  counts[name]++;
}

inline void report_assertion(const std::string& message) {
  Lock lock(mutex);
  assertions.push_back(message);
}

inline bool is_capturing(int64_t stream = current_stream) {
  Lock lock(mutex);
  return capture && capture->streams.count(stream);
}

[[noreturn]] inline void invalidate_capture(const std::string& what) {
  capture->is_invalid = true;
  fail(900, "operation not permitted when stream is capturing (" + what + ")");
}

inline void record(Step step) {
  Lock lock(mutex);
  if (capture->is_invalid) fail(901, "operation failed due to a previous error during capture");
  capture->steps.push_back(std::move(step));
}

// The host waits for the device, and so learns of a failed assertion.
inline void synchronize(const std::string& what, int64_t stream = current_stream) {
  Lock lock(mutex);
  bool is_concerned = capture && (capture->is_global || capture->thread == std::this_thread::get_id());
  if (is_concerned || is_capturing(stream)) invalidate_capture(what);
  count("synchronization " + what);
  if (!assertions.empty()) fail(710, "device-side assert triggered: " + assertions.front());
}

}  // namespace simulated
