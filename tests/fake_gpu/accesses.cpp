// Checks every access that a kernel makes: its bounds, its alignment, and races on shared memory.

#include <string.h>

#include <algorithm>
#include <vector>

u32 cw_dynamic_shared;
u64 cw_globals;

namespace {

// Who last used a byte of shared memory, and when.
struct Use {
  u64 time;
  unsigned thread;
};
struct Shadow {
  Use write, read, other_read;
};

cw_range recent[64];  // by page, since the search would otherwise take most of the time
std::vector<char> shared;
std::vector<Shadow> shadows;
u64 now, block_synced, warp_synced[MAX_THREADS / WARP];

[[noreturn]] void refuse(u64 at, u32 size, cw_access access, bool in_shared = false) {
  report->address = at, report->size = size, report->in_shared = in_shared;
  cw_fail(at % size ? CW_MISALIGNED : access == CW_READ ? CW_BAD_READ : CW_BAD_WRITE);
}

bool aligned(u64 at, u32 size) { return !(at & (size - 1)); }

bool races_with(const Use& use) {
  bool same_warp = use.thread / WARP == thread / WARP;
  u64 synced = same_warp ? warp_synced[thread / WARP] : block_synced;
  return use.thread != thread && use.time >= synced;
}

// The threads run in one fixed order, which would hide a race, so look for races explicitly.
void note_shared(u32 offset, u32 size, bool write) {
  for (Shadow *s = &shadows[offset], *end = s + size; s < end; ++s) {
    if (write) {
      report->raced |= races_with(s->read) || races_with(s->other_read);
      s->write = {now, thread};
    } else {
      report->raced |= races_with(s->write);
      if (s->read.thread != thread) s->other_read = s->read;
      s->read = {now, thread};
    }
  }
}

__attribute__((noinline)) void* find_global(u64 at, u32 size, cw_access access) {
  const cw_range* found = launch.allocations.find(at, size);
  if (!found) found = launch.variables.find(at, size);
  if (!found || !aligned(at, size)) refuse(at, size, access);
  recent[at / 4096 % 64] = *found;
  return (void*)at;
}

}  // namespace

void begin_launch() {
  const cw_range& dynamic = launch.shared.first[launch.shared.count - 1];
  cw_globals = launch.globals, cw_dynamic_shared = dynamic.start;
  memset(recent, 0, sizeof recent);
  shared.resize(dynamic.end);
  shadows.resize(std::max(shadows.size(), shared.size()));
}

void poison_shared() { memset(shared.data(), 0xFF, shared.size()); }

void note_block_barrier() {
  block_synced = ++now;
  std::fill(std::begin(warp_synced), std::end(warp_synced), now);
}

void note_warp_barrier(unsigned warp) { warp_synced[warp] = ++now; }

void* cw_global(u64 at, u32 size, cw_access access) {
  if (aligned(at, size) && recent[at / 4096 % 64].holds(at, size)) return (void*)at;
  return find_global(at, size, access);
}

void* cw_shared(u32 offset, u32 size, cw_access access) {
  if (!aligned(offset, size) || !launch.shared.find(offset, size))
    refuse(offset, size, access, true);
  if (access != CW_ATOMIC) note_shared(offset, size, access == CW_WRITE);
  return &shared[offset];
}

void* cw_local(u64 at, u32 size, cw_access access) {
  if (!aligned(at, size) || !own_stack().holds(at, size)) refuse(at, size, access);
  return (void*)at;
}

void* cw_generic(u64 at, u32 size, cw_access access) {
  if (at >> 32 == CW_SHARED_WINDOW >> 32) return cw_shared(at, size, access);
  return (own_stack().holds(at, size) ? cw_local : cw_global)(at, size, access);
}
