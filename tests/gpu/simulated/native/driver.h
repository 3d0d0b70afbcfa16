// The part of libcuda.so.1 that loads and launches kernels. A "cubin" is a kernel's number, as text.
#pragma once

#include <pybind11/pybind11.h>

#include "state.h"

namespace simulated {

struct LaunchConfig {
  unsigned grid[3], block[3], shared_bytes;
  int64_t stream;
};

// This is kernels.launch(number, grid, threads, stream, address of the parameters).
inline auto& launch_kernel = *new pybind11::object;
inline thread_local std::string driver_error;

inline int refuse(int status, const std::string& message) {
  driver_error = message;
  return status;
}

inline int need_context() {
  return contexts.empty() || !contexts.back() ? refuse(201, "invalid device context") : 0;
}

extern "C" {

int cuInit(unsigned) { return 0; }

int cuDriverGetVersion(int* version) { return *version = 12080, 0; }

int cuGetErrorString(int, const char** text) { return *text = driver_error.c_str(), 0; }

int cuDeviceGet(int* device, int index) {
  return index ? refuse(101, "invalid device ordinal") : (*device = 0);
}

int cuDevicePrimaryCtxRetain(void** context, int) { return *context = kPrimaryContext, 0; }

int cuCtxGetCurrent(void** context) { return *context = contexts.empty() ? nullptr : contexts.back(), 0; }

int cuCtxPushCurrent_v2(void* context) { return contexts.push_back(context), 0; }

int cuCtxSetCurrent(void* context) {
  if (!contexts.empty()) contexts.pop_back();
  return context ? cuCtxPushCurrent_v2(context) : 0;
}

int cuCtxPopCurrent_v2(void** context) {
  if (int status = need_context()) return status;
  if (context) *context = contexts.back();
  return contexts.pop_back(), 0;
}

int cuModuleLoadData(intptr_t* module, const char* image) { return *module = std::atol(image), need_context(); }

int cuModuleGetFunction(intptr_t* function, intptr_t module, const char*) { return *function = module, 0; }

int cuFuncSetAttribute(intptr_t, int, int) { return 0; }

int cuLaunchKernelEx(const LaunchConfig* config, intptr_t function, intptr_t parameters, void**) {
  if (int status = need_context()) return status;
  pybind11::gil_scoped_acquire gil;
  try {
    auto grid = pybind11::make_tuple(config->grid[0], config->grid[1], config->grid[2]);
    launch_kernel(function, grid, config->block[0], config->stream, parameters);
    return 0;
  } catch (const pybind11::error_already_set& error) {
    return refuse(719, error.what());
  }
}

}  // extern "C"

}  // namespace simulated
