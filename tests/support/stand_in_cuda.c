/* As much of CUDA's driver as Triton needs to load and launch a kernel. Nothing runs: each launch goes to Python.
 *
 * launcher.py builds and starts it.
 */

#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>

#include "cuda.h"

enum {
  SHARED_WITHOUT_ASKING = 48 * 1024, /* a function must ask for more than this before it is launched */
  SHARED_KEPT_BY_CUDA = 1024,
  THREADS_PER_BLOCK = 1024,
  REGISTERS_PER_BLOCK = 64 * 1024,
  THREADS_PER_WARP = 32,
};

/* cuda.h leaves these types to the driver. */
struct CUctx_st {
  int unused;
};

struct CUfunc_st {
  unsigned shared_allowed;
};

struct CUmod_st {
  struct CUfunc_st function; /* a module of Triton's holds one kernel */
};

typedef void (*LaunchHandler)(CUfunction function, const unsigned *grid, const unsigned *block, unsigned shared,
                              void **parameters);

static struct CUctx_st the_context;
static int shared_limit;
static CUdeviceptr first_address;
static LaunchHandler on_launch;

void stand_in_start(int shared, CUdeviceptr address, LaunchHandler handler) {
  shared_limit = shared;
  first_address = address;
  on_launch = handler;
}

/* Triton's C code is built to call this for dlopen, so that it never reaches a real driver. */
void *stand_in_dlopen(const char *name, int flags) {
  if (name != NULL && strcmp(name, "libcuda.so.1") == 0) {
    return dlopen(OWN_NAME, flags);
  }
  return dlopen(name, flags);
}

CUresult cuGetErrorString(CUresult error, const char **text) {
  switch (error) {
  case CUDA_ERROR_INVALID_IMAGE:
    *text = "the module is not a cubin";
    break;
  case CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES:
    *text = "more shared memory than is allowed";
    break;
  default:
    *text = "the stand-in driver refused the call";
  }
  return CUDA_SUCCESS;
}

CUresult cuDriverGetVersion(int *version) {
  *version = CUDA_VERSION;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice *device, int index) {
  *device = index;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
  switch (attribute) {
  case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN:
    *value = shared_limit;
    break;
  case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR:
    *value = shared_limit + SHARED_KEPT_BY_CUDA;
    break;
  case CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_BLOCK:
    *value = REGISTERS_PER_BLOCK;
    break;
  case CU_DEVICE_ATTRIBUTE_WARP_SIZE:
    *value = THREADS_PER_WARP;
    break;
  default: /* clocks, bus width and the number of multiprocessors, which no launch depends on */
    *value = 0;
  }
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
  *context = &the_context;
  return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext *context) {
  *context = &the_context;
  return CUDA_SUCCESS;
}

CUresult cuCtxSetCurrent(CUcontext context) { return CUDA_SUCCESS; }

/* Triton links to these two, and calls them only to size the buffer of a kernel that prints. */
CUresult cuCtxGetLimit(size_t *value, CUlimit limit) { return CUDA_ERROR_NOT_SUPPORTED; }

CUresult cuCtxSetLimit(CUlimit limit, size_t value) { return CUDA_ERROR_NOT_SUPPORTED; }

CUresult cuModuleLoadData(CUmodule *module, const void *image) {
  if (memcmp(image, "\177ELF", 4) != 0) {
    return CUDA_ERROR_INVALID_IMAGE;
  }
  *module = malloc(sizeof(struct CUmod_st));
  if (*module == NULL) {
    return CUDA_ERROR_OUT_OF_MEMORY;
  }
  (*module)->function.shared_allowed = SHARED_WITHOUT_ASKING;
  return CUDA_SUCCESS;
}

/* The memory is kept, so that no two functions ever share a handle. */
CUresult cuModuleUnload(CUmodule module) { return CUDA_SUCCESS; }

CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
  *function = &module->function;
  return CUDA_SUCCESS;
}

CUresult cuFuncGetAttribute(int *value, CUfunction_attribute attribute, CUfunction function) {
  if (attribute == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK) {
    *value = THREADS_PER_BLOCK;
  } else { /* registers, spills and static shared memory: read those from the cubin */
    *value = 0;
  }
  return CUDA_SUCCESS;
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
  if (attribute != CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES) {
    return CUDA_SUCCESS;
  }
  if (value > shared_limit) {
    return CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES;
  }
  function->shared_allowed = value;
  return CUDA_SUCCESS;
}

CUresult cuFuncSetCacheConfig(CUfunction function, CUfunc_cache config) { return CUDA_SUCCESS; }

/* This is how Triton tells a tensor on the device from one on the host. */
CUresult cuPointerGetAttribute(void *value, CUpointer_attribute attribute, CUdeviceptr address) {
  if (attribute != CU_POINTER_ATTRIBUTE_DEVICE_POINTER) {
    return CUDA_ERROR_NOT_SUPPORTED;
  }
  if (address < first_address) {
    return CUDA_ERROR_INVALID_VALUE;
  }
  *(CUdeviceptr *)value = address;
  return CUDA_SUCCESS;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig *config, CUfunction function, void **parameters, void **extra) {
  if (config->sharedMemBytes > function->shared_allowed) {
    return CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES;
  }
  const unsigned grid[] = {config->gridDimX, config->gridDimY, config->gridDimZ};
  const unsigned block[] = {config->blockDimX, config->blockDimY, config->blockDimZ};
  on_launch(function, grid, block, config->sharedMemBytes, parameters);
  return CUDA_SUCCESS;
}
