/* Answers the questions that nvFuser asks about the device while it schedules and compiles, with
 * the figures of an H100. Preloaded, it takes the place of functions in torch and CUDA's runtime.
 * Nothing can be launched. */
#include <cuda_runtime_api.h>
#include <string.h>

static struct cudaDeviceProp device = {
    .major = 9,
    .minor = 0,
    .warpSize = 32,
    .multiProcessorCount = 132,
    .l2CacheSize = 50 << 20,
    .memoryBusWidth = 5120,
    .maxThreadsPerBlock = 1024,
    .maxThreadsPerMultiProcessor = 2048,
    .maxBlocksPerMultiProcessor = 32,
    .maxThreadsDim = {1024, 1024, 64},
    .maxGridSize = {2147483647, 65535, 65535},
    .regsPerBlock = 65536,
    .regsPerMultiprocessor = 65536,
    .sharedMemPerBlock = 48 << 10,
    .sharedMemPerBlockOptin = 227 << 10,
    .sharedMemPerMultiprocessor = 228 << 10,
};

/* at::cuda and c10::cuda, by their mangled names. */
void *_ZN2at4cuda26getCurrentDevicePropertiesEv(void) { return &device; }
void *_ZN2at4cuda19getDevicePropertiesEa(void) { return &device; }
int _ZN2at4cuda9warp_sizeEv(void) { return device.warpSize; }
void _ZN2at4cuda3jit21initializeCudaContextEv(void) {}
int _ZN3c104cuda14ExchangeDeviceEa(void) { return 0; }
int _ZN3c104cuda14MaybeSetDeviceEa(void) { return 0; }
int _ZN3c104cuda14current_deviceEv(void) { return 0; }

cudaError_t cudaGetDevice(int *index) {
    *index = 0;
    return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *properties, int index) {
    *properties = device;
    return cudaSuccess;
}

/* Only clock rates are asked for, in kHz. */
cudaError_t cudaDeviceGetAttribute(int *value, enum cudaDeviceAttr attribute, int index) {
    *value = 2000000;
    return cudaSuccess;
}

static int succeed(void) { return 0; }

static int answer_one(int *answer) {
    *answer = 1;
    return 0;
}

cudaError_t cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned version,
                                             unsigned long long flags,
                                             enum cudaDriverEntryPointQueryResult *status) {
    int asks = strstr(name, "GetFunction") || strstr(name, "GetAttribute") || strstr(name, "Occupancy");
    *function = asks ? (void *)answer_one : (void *)succeed;
    *status = cudaDriverEntryPointSuccess;
    return cudaSuccess;
}
