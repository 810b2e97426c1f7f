// What a translated kernel asks of the runtime. It includes nothing, so that builds are quick.

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned u32;
typedef unsigned long long u64;
typedef unsigned __int128 u128;
typedef signed char s8;
typedef short s16;
typedef int s32;
typedef long long s64;
typedef __int128 s128;
typedef float f32;
typedef double f64;

enum cw_fault {
  CW_NO_FAULT,
  CW_BAD_READ,
  CW_BAD_WRITE,
  CW_MISALIGNED,
  CW_STUCK,
  CW_BAD_DIVISION,
  CW_TRAP
};
__attribute__((noreturn)) void cw_fail(enum cw_fault);

// Memory

#define CW_SHARED_WINDOW (1ull << 62)  // the generic address of shared memory
extern u64 cw_globals;                 // the address of the module's variables
extern u32 cw_dynamic_shared;          // the offset of the launch's own shared memory

// Each checks an access to its state space, and returns the host's address of the bytes.
enum cw_access { CW_READ, CW_WRITE, CW_ATOMIC };
void* cw_global(u64 address, u32 size, enum cw_access);
void* cw_shared(u32 offset, u32 size, enum cw_access);
void* cw_local(u64 address, u32 size, enum cw_access);
void* cw_generic(u64 address, u32 size, enum cw_access);

// Threads

struct cw_dim3 {
  u32 x, y, z;
};
extern struct cw_dim3 cw_tid, cw_ntid, cw_ctaid, cw_nctaid;
extern u32 cw_laneid;

// Waits for the block, and returns how many of its threads passed 1.
u32 cw_barrier(u32 predicate);

enum cw_warp_operation {
  CW_WARP_SYNC,
  CW_WARP_SHUFFLE,
  CW_WARP_ADD,
  CW_WARP_MIN,
  CW_WARP_MAX,
  CW_WARP_AND,
  CW_WARP_OR,
  CW_WARP_XOR
};
// Waits for the lanes of `mask`, and returns the value of lane `source`, or all values combined.
s64 cw_warp_call(enum cw_warp_operation, u32 mask, s64 value, u32 source);

// The lane that shfl reads, given its operands b and c; -1 if that is out of range.
enum cw_shuffle { CW_UP, CW_DOWN, CW_BFLY, CW_IDX };
s32 cw_source_lane(enum cw_shuffle, u32 lane, u32 limits);
