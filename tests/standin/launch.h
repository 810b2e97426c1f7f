// What a kernel's library and the runtime share. compiler.py puts this before each of them.

typedef decltype(sizeof 0) size_t;

struct cw_dim3 {
  unsigned x, y, z;
};

struct cw_kernel {
  void (*entry)(void** parameters);  // runs one thread
  const size_t* sizes;               // of the parameters
  size_t count;
  size_t bound;  // on the threads of a block
  // The library's image: constants, then its zeroed statics, which are the shared memory.
  char *image, *shared, *end;
};

extern "C" {
extern char cw_dynamic_shared[];
void cw_barrier();
void cw_warp_barrier(unsigned mask);
unsigned long long cw_shuffle(unsigned mask, unsigned long long value, int source_lane);
void cw_check_atomic(void* address, size_t size);
float cw_widen_float16(unsigned short bits);
unsigned short cw_narrow_to_float16(float value);
}
