// What runtime.cpp and accesses.cpp share. compiler.py joins the three, after launch.h.

#include <algorithm>

constexpr unsigned MAX_THREADS = 1024, WARP = 32;

struct cw_range {
  u64 start, end;
  bool holds(u64 at, u32 size) const { return at >= start && at < end && size <= end - at; }
};

// In order of address.
struct cw_ranges {
  const cw_range* first;
  u64 count;
  const cw_range* find(u64 at, u32 size) const {
    auto found = std::partition_point(first, first + count, [=](auto& r) { return r.end <= at; });
    return found != first + count && found->holds(at, size) ? found : nullptr;
  }
};

struct cw_launch {
  void (*entry)(const u64* parameters);  // runs one thread
  const u64* parameters;
  cw_dim3 grid, block;
  cw_ranges allocations, variables;
  cw_ranges shared;  // the last is the dynamic shared memory
  u64 globals;
  int waits;
};

struct cw_report {
  u64 address, size;
  cw_fault fault;
  unsigned block, thread;
  int in_shared, raced;
};

static cw_launch launch;
static cw_report* report;
static unsigned thread;  // which is running, within its block

static cw_range own_stack();
static void begin_launch(), poison_shared(), note_block_barrier(), note_warp_barrier(unsigned warp);
