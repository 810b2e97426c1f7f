// Runs the threads of a launch, and checks every access that they make.

#include <setjmp.h>
#include <string.h>
#include <ucontext.h>

#include <algorithm>
#include <vector>

cw_dim3 cw_tid, cw_ntid, cw_ctaid, cw_nctaid;
u32 cw_laneid, cw_dynamic_shared;
u64 cw_globals;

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

namespace {

constexpr unsigned MAX_THREADS = 1024, WARP = 32;
constexpr size_t STACK = (256 << 10) + 320;  // odd, so that the stacks' tops share no cache set

enum State { FRESH, READY, AT_BARRIER, IN_WARP_CALL, DONE };

struct Fiber {
  jmp_buf start, resume;
  State state;
  cw_warp_operation operation;
  u32 mask, source;
  s64 offered, received;
};

// Who last used a byte of shared memory, and when.
struct Use {
  u64 time;
  unsigned thread;
};
struct Shadow {
  Use write, read, other_read;
};

alignas(64) char stacks[MAX_THREADS][STACK];
Fiber fibers[MAX_THREADS];
unsigned fibers_made;
jmp_buf scheduler, abandon;

cw_launch launch;
cw_report* report;
unsigned thread_count, block, thread;

cw_range recent[64];  // by page, since the search would otherwise take most of the time
std::vector<char> shared;
std::vector<Shadow> shadows;
u64 now, block_synced, warp_synced[MAX_THREADS / WARP];

// Memory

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

// One order of the threads hides some races, so they are looked for as well.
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

cw_range own_stack() {
  u64 start = u64(stacks[launch.waits ? thread : 0]);
  return {start, start + STACK};
}

// Threads

cw_dim3 unravel(u64 index, cw_dim3 shape) {
  if (index < shape.x) return {unsigned(index), 0, 0};
  u64 row = index / shape.x;
  return {unsigned(index % shape.x), unsigned(row % shape.y), unsigned(row / shape.y)};
}

void become(unsigned index) {
  thread = index, cw_laneid = index % WARP, cw_tid = unravel(index, cw_ntid);
}

// Where no thread ever waits, the first fiber runs them all in a plain loop.
void fiber_main() {
  if (!_setjmp(fibers[fibers_made].start)) _longjmp(scheduler, 1);
  launch.entry(launch.parameters);
  while (!launch.waits && thread + 1 < thread_count) {
    become(thread + 1);
    launch.entry(launch.parameters);
  }
  fibers[thread].state = DONE;
  _longjmp(scheduler, 1);
}

// ucontext only sets up the stack: its switches make a system call, and _longjmp does not.
void make_fiber() {
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {stacks[fibers_made], 0, STACK};
  makecontext(&context, fiber_main, 0);
  if (!_setjmp(scheduler)) setcontext(&context);
  ++fibers_made;
}

void resume(unsigned index) {
  become(index);
  Fiber& fiber = fibers[index];
  if (!_setjmp(scheduler)) _longjmp(fiber.state == FRESH ? fiber.start : fiber.resume, 1);
}

s64 suspend(State state) {
  fibers[thread].state = state;
  if (!_setjmp(fibers[thread].resume)) _longjmp(scheduler, 1);
  return fibers[thread].received;
}

s64 combine(cw_warp_operation operation, s64 a, s64 b) {
  switch (operation) {
    case CW_WARP_ADD: return a + b;
    case CW_WARP_MIN: return std::min(a, b);
    case CW_WARP_MAX: return std::max(a, b);
    case CW_WARP_AND: return a & b;
    case CW_WARP_OR: return a | b;
    default: return a ^ b;
  }
}

// Gives each lane of `group` the result of the call in which they all wait.
void finish_warp_call(Fiber* lanes, u32 group) {
  const Fiber& leader = lanes[__builtin_ctz(group)];
  s64 total = leader.offered;
  for (u32 rest = group & (group - 1); rest; rest &= rest - 1)
    total = combine(leader.operation, total, lanes[__builtin_ctz(rest)].offered);
  if (leader.operation == CW_WARP_SYNC) warp_synced[(lanes - fibers) / WARP] = ++now;
  for (u32 rest = group; rest; rest &= rest - 1) {
    Fiber& fiber = lanes[__builtin_ctz(rest)];
    fiber.state = READY, fiber.received = total;
    if (fiber.operation == CW_WARP_SHUFFLE)  // a lane that takes no part has no value to give
      fiber.received = group >> fiber.source & 1 ? lanes[fiber.source].offered : -1;
  }
}

// Completes the calls that have all their lanes; returns whether there were any.
bool finish_warp_calls(Fiber* lanes, unsigned count) {
  u32 waiting = 0, running = 0;
  for (unsigned lane = 0; lane < count; ++lane) {
    waiting |= u32(lanes[lane].state == IN_WARP_CALL) << lane;
    running |= u32(lanes[lane].state != DONE) << lane;
  }
  bool finished = false;
  for (u32 rest = waiting, group; rest; rest &= ~group) {
    const Fiber& leader = lanes[__builtin_ctz(rest)];
    group = 0;
    for (unsigned lane = 0; lane < count; ++lane)
      group |= u32(lanes[lane].mask == leader.mask && lanes[lane].operation == leader.operation)
               << lane;
    group &= rest;
    if (group == (leader.mask & running)) finish_warp_call(lanes, group), finished = true;
  }
  if (waiting && !finished) cw_fail(CW_STUCK);
  return finished;
}

// Returns whether any thread was waiting.
bool finish_barrier(unsigned count) {
  s64 total = 0;
  bool finished = false;
  for (Fiber* fiber = fibers; fiber < fibers + count; ++fiber)
    if (fiber->state == AT_BARRIER) total += fiber->offered;
  for (Fiber* fiber = fibers; fiber < fibers + count; ++fiber)
    if (fiber->state == AT_BARRIER) fiber->state = READY, fiber->received = total, finished = true;
  return finished;
}

// Each thread runs as far as it can before the next one starts.
void run_block() {
  std::fill(shared.begin(), shared.end(), char(0xFF));
  unsigned count = launch.waits ? thread_count : 1;
  for (unsigned t = 0; t < count; ++t) fibers[t].state = FRESH;
  do {
    block_synced = ++now;
    std::fill(std::begin(warp_synced), std::end(warp_synced), now);
    for (unsigned first = 0; first < count; first += WARP) {
      unsigned lanes = std::min(WARP, count - first);
      do {
        for (unsigned t = first; t < first + lanes; ++t)
          if (fibers[t].state <= READY) resume(t);
      } while (launch.waits && finish_warp_calls(fibers + first, lanes));
    }
  } while (launch.waits && finish_barrier(count));
}

}  // namespace

extern "C" void cw_run(const cw_launch* launched, cw_report* result) {
  launch = *launched, report = result;
  cw_nctaid = launch.grid, cw_ntid = launch.block, cw_globals = launch.globals;
  thread_count = cw_ntid.x * cw_ntid.y * cw_ntid.z;
  memset(recent, 0, sizeof recent);
  const cw_range& dynamic = launch.shared.first[launch.shared.count - 1];
  cw_dynamic_shared = dynamic.start;
  shared.resize(dynamic.end);
  shadows.resize(std::max(shadows.size(), shared.size()));
  while (fibers_made < (launch.waits ? thread_count : 1)) make_fiber();

  if (_setjmp(abandon)) return;
  // Backwards, since nothing may depend on the order of the blocks.
  for (u64 index = u64(cw_nctaid.x) * cw_nctaid.y * cw_nctaid.z; index--;) {
    block = index, cw_ctaid = unravel(index, cw_nctaid);
    run_block();
  }
}

void cw_fail(cw_fault fault) {
  report->fault = fault, report->block = block, report->thread = thread;
  _longjmp(abandon, 1);
}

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

u32 cw_barrier(u32 predicate) {
  fibers[thread].offered = predicate;
  return suspend(AT_BARRIER);
}

s64 cw_warp_call(cw_warp_operation operation, u32 mask, s64 value, u32 source) {
  Fiber& fiber = fibers[thread];
  fiber.operation = operation, fiber.mask = mask, fiber.offered = value, fiber.source = source;
  return suspend(IN_WARP_CALL);
}

s32 cw_source_lane(cw_shuffle mode, u32 lane, u32 limits) {
  s32 own = cw_laneid, given = lane & 31, segment = limits >> 8 & 31;
  s32 first = own & segment, limit = first | (limits & 31 & ~segment);
  if (mode == CW_UP) return own - given >= limit ? own - given : -1;
  s32 source = mode == CW_DOWN   ? own + given
               : mode == CW_BFLY ? own ^ given
                                 : first | (given & ~segment);
  return source <= limit ? source : -1;
}
