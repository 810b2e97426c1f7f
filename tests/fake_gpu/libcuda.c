// The fixed part of the fake GPU's libcuda.so.1. libcuda.py adds a line for each symbol of cuda.h.
//
// It has two kinds of caller. cuda.bindings is given functions that lead into Python. NVIDIA's
// libraries get the answers below, which are just enough for cuDNN to build its runtime-compiled
// engines. Those stay in C, because cuDNN still calls after the interpreter has ended.

#define _GNU_SOURCE
#include <dlfcn.h>
#include <string.h>
#include <unistd.h>

enum { SUCCESS = 0, INVALID_VALUE = 1, NOT_FOUND = 500, NOT_SUPPORTED = 801 };  // CUresult
enum { SYMBOL_FOUND = 0, SYMBOL_NOT_FOUND = 1 };  // CUdriverProcAddressQueryResult
enum { ATTRIBUTES = 256 };

// Set from Python.
void* (*fake_gpu_resolve)(const char* name, int version, unsigned long long flags);
int fake_gpu_driver_version;
int fake_gpu_attributes[ATTRIBUTES];

// Like a hang in the real driver, it lets no Python signal handler run.
void fake_gpu_hang(void) {
  for (;;) pause();
}

static int is_in_cuda_bindings(void* address) {
  Dl_info found;
  return dladdr(address, &found) && strstr(found.dli_fname, "cuda/bindings/") &&
         strstr(strrchr(found.dli_fname, '/'), "driver");
}

static void* exported(const char* name) {
  static void* self;
  if (!self) self = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
  return dlsym(self, name);
}

int cuGetProcAddress_v2(const char* name, void** function, int version, unsigned long long flags,
                        int* status) {
  if (fake_gpu_resolve && is_in_cuda_bindings(__builtin_return_address(0))) {
    *function = fake_gpu_resolve(name, version, flags);
  } else if (!strcmp(name, "cuGetProcAddress") && version >= 12000) {
    *function = cuGetProcAddress_v2;
  } else {
    *function = exported(name);
  }
  if (status) *status = *function ? SYMBOL_FOUND : SYMBOL_NOT_FOUND;
  return SUCCESS;
}

int cuGetProcAddress(const char* name, void** function, int version, unsigned long long flags) {
  cuGetProcAddress_v2(name, function, version, flags, NULL);
  return *function ? SUCCESS : NOT_FOUND;
}

int cuDeviceGetAttribute(int* value, unsigned attribute) {
  if (attribute >= ATTRIBUTES) return INVALID_VALUE;
  *value = fake_gpu_attributes[attribute];
  return SUCCESS;
}

// The kinds of answer. Parameters that are not needed are left out, which the C ABI allows.
#define REFUSE(name) int name(void) { return NOT_SUPPORTED; }
#define ACCEPT(name) int name(void) { return SUCCESS; }
#define GIVE(name, type, value) int name(type* result) { *result = value; return SUCCESS; }
#define GIVE_ZERO(name) GIVE(name, int, 0)
#define GIVE_ONE(name) GIVE(name, int, 1)
#define GIVE_VERSION(name) GIVE(name, int, fake_gpu_driver_version)
#define GIVE_HANDLE(name) GIVE(name, void*, &fake_gpu_driver_version)
#define GIVE_TEXT(name) \
  int name(int status, const char** text) { *text = "fake GPU"; return SUCCESS; }
