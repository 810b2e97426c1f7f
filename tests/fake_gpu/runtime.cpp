// Runs the threads of a launch.

#include <setjmp.h>
#include <ucontext.h>

#include <algorithm>

cw_dim3 cw_tid, cw_ntid, cw_ctaid, cw_nctaid;
u32 cw_laneid;

namespace {

// Not a power of two, so that the tops of the fibers' stacks fall in different cache sets.
constexpr size_t STACK = (256 << 10) + 320;

enum State { FRESH, READY, AT_BARRIER, IN_WARP_CALL, DONE };

struct Fiber {
  jmp_buf start, resume;
  State state;
  cw_warp_operation operation;
  u32 mask, source;
  s64 offered, received;
};

alignas(64) char stacks[MAX_THREADS][STACK];
Fiber fibers[MAX_THREADS];
unsigned fibers_made;
jmp_buf scheduler, abandon;
unsigned thread_count, block;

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
  if (leader.operation == CW_WARP_SYNC) note_warp_barrier((lanes - fibers) / WARP);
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
  poison_shared();
  unsigned count = launch.waits ? thread_count : 1;
  for (unsigned t = 0; t < count; ++t) fibers[t].state = FRESH;
  do {
    note_block_barrier();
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

cw_range own_stack() {
  u64 start = u64(stacks[launch.waits ? thread : 0]);
  return {start, start + STACK};
}

extern "C" void cw_run(const cw_launch* launched, cw_report* result) {
  launch = *launched, report = result;
  cw_nctaid = launch.grid, cw_ntid = launch.block;
  thread_count = cw_ntid.x * cw_ntid.y * cw_ntid.z;
  begin_launch();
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
