/* Stands in for libcuda.so.1. It is built against NVIDIA's own header, keeps a stack of contexts
 * for each thread, and records the last launch. */
#include <cuda.h>
#include <stdint.h>
#include <string.h>

enum { MOST_PARAMETERS = 64 };

/* grid x y z, block x y z, shared bytes, stream, context, attributes */
uint64_t last_launch[10];
uint64_t last_parameters[MOST_PARAMETERS];
int parameter_count; /* the real driver reads this from the kernel */
int granted_shared_bytes;
int next_launch_status;

static __thread CUcontext contexts[8];
static __thread int depth;

CUresult cuInit(unsigned flags) { return flags ? CUDA_ERROR_INVALID_VALUE : CUDA_SUCCESS; }

CUresult cuDriverGetVersion(int *version) {
    *version = CUDA_VERSION;
    return CUDA_SUCCESS;
}

CUresult cuGetErrorString(CUresult status, const char **text) {
    *text = status == CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES ? "too many resources" : "another error";
    return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice *device, int index) {
    *device = index;
    return index < 2 ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}

/* Handles use the upper half of a pointer, which a careless binding would lose. */
CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
    *context = (CUcontext)((1ull << 40) + device);
    return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext context) {
    contexts[depth++] = context;
    return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext *context) {
    *context = contexts[--depth];
    return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext *context) {
    *context = depth ? contexts[depth - 1] : NULL;
    return CUDA_SUCCESS;
}

CUresult cuCtxSetCurrent(CUcontext context) {
    depth -= depth > 0;
    return cuCtxPushCurrent(context);
}

CUresult cuModuleLoadData(CUmodule *module, const void *image) {
    *module = depth ? (CUmodule)contexts[depth - 1] : NULL;
    return !depth ? CUDA_ERROR_INVALID_CONTEXT : memcmp(image, "\177ELF", 4) ? CUDA_ERROR_INVALID_IMAGE : 0;
}

CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
    *function = (CUfunction)module;
    return strcmp(name, "kernel") ? CUDA_ERROR_NOT_FOUND : CUDA_SUCCESS;
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
    if (attribute == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES) granted_shared_bytes = value;
    return CUDA_SUCCESS;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig *c, CUfunction function, void **parameters, void **extra) {
    if (!depth || (void *)contexts[depth - 1] != (void *)function) return CUDA_ERROR_INVALID_HANDLE;
    if (extra) return CUDA_ERROR_INVALID_VALUE;
    uint64_t launch[] = {c->gridDimX,  c->gridDimY,  c->gridDimZ,       c->blockDimX,
                         c->blockDimY, c->blockDimZ, c->sharedMemBytes, (uint64_t)c->hStream,
                         (uint64_t)contexts[depth - 1], c->numAttrs};
    memcpy(last_launch, launch, sizeof launch);
    for (int k = 0; k < parameter_count; k++) memcpy(&last_parameters[k], parameters[k], 8);
    CUresult status = next_launch_status;
    next_launch_status = 0;
    return status;
}

/* Triton's own launcher links to this. */
CUresult cuPointerGetAttribute(void *answer, CUpointer_attribute attribute, CUdeviceptr pointer) {
    memcpy(answer, &pointer, sizeof pointer);
    return CUDA_SUCCESS;
}
