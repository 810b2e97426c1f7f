// Runs the threads of a launch, and checks every access that they make.

#include <math.h>
#include <setjmp.h>
#include <signal.h>
#include <stdint.h>
#include <string.h>
#include <ucontext.h>

#include <algorithm>
#include <vector>

extern "C" {
cw_dim3 threadIdx, blockIdx, blockDim, gridDim;
alignas(16) char cw_dynamic_shared[48 << 10];
}

enum cw_fault { NO_FAULT, BAD_READ, BAD_WRITE, MISALIGNED, STUCK, BAD_DIVISION };

struct cw_report {
  size_t address, size;
  cw_fault fault;
  unsigned block, thread;
  int raced;
};

struct cw_range {
  uintptr_t start, end;
  bool holds(uintptr_t at, size_t size) const {
    return at >= start && at < end && size <= end - at;
  }
};

namespace {

constexpr unsigned MAX_THREADS = 1024, WARP = 32;
constexpr size_t STACK = (256 << 10) + 320;  // odd, so that the stacks' tops share no cache set

enum State { FRESH, READY, AT_BARRIER, IN_WARP_CALL, DONE };

struct Fiber {
  jmp_buf start, resume;
  State state;
  unsigned mask;
  int source;  // the lane to read, or -1 in __syncwarp
  uint64_t offered, received;
};

// Who last used a byte of shared memory, and when.
struct Use {
  uint64_t time;
  unsigned thread;
};
struct Shadow {
  Use write, read, other_read;
};

alignas(64) char stacks[MAX_THREADS][STACK];
Fiber fibers[MAX_THREADS];
unsigned fibers_made;
jmp_buf scheduler, abandon;

const cw_kernel* kernel;
void** parameters;
size_t dynamic_size;
bool cooperative;
unsigned thread_count, block, thread;
cw_report* report;

const cw_range *ranges, *ranges_end;
cw_range recent[64];  // by page, since the search would otherwise take most of the time
std::vector<Shadow> shadows;
uint64_t now, block_synced, warp_synced[MAX_THREADS / WARP];

[[noreturn]] void fail(cw_fault fault, uintptr_t address = 0, size_t size = 0) {
  *report = {address, size, fault, block, thread, report->raced};
  _longjmp(abandon, 1);
}

// Memory

bool races_with(const Use& use) {
  bool same_warp = use.thread / WARP == thread / WARP;
  uint64_t synced = same_warp ? warp_synced[thread / WARP] : block_synced;
  return use.thread != thread && use.time >= synced;
}

// One order of the threads hides some races, so they are looked for as well.
void note_shared(size_t offset, size_t size, bool write) {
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

__attribute__((noinline)) void check_slowly(uintptr_t at, size_t size, bool write, bool atomic) {
  cw_range stack{uintptr_t(stacks), uintptr_t(stacks + MAX_THREADS)};
  cw_range shared{uintptr_t(kernel->shared), uintptr_t(kernel->end)};
  cw_range constants{uintptr_t(kernel->image), shared.start};
  cw_range dynamic{uintptr_t(cw_dynamic_shared), uintptr_t(cw_dynamic_shared + dynamic_size)};
  if (dynamic.holds(at, size)) {
    if (!atomic) note_shared(at - dynamic.start, size, write);
  } else if (shared.holds(at, size)) {
    if (!atomic) note_shared(dynamic_size + at - shared.start, size, write);
  } else if (!stack.holds(at, size) && (write || !constants.holds(at, size))) {
    auto found = std::partition_point(ranges, ranges_end, [=](auto& r) { return r.end <= at; });
    if (found == ranges_end || !found->holds(at, size))
      fail(write ? BAD_WRITE : BAD_READ, at, size);
    recent[at / 4096 % 64] = *found;
  }
}

inline void check(void* address, size_t size, bool write, bool atomic = false) {
  auto at = uintptr_t(address);
  if (!recent[at / 4096 % 64].holds(at, size)) check_slowly(at, size, write, atomic);
}

// Threads

cw_dim3 unravel(uint64_t index, cw_dim3 shape) {
  if (index < shape.x) return {unsigned(index), 0, 0};
  uint64_t row = index / shape.x;
  return {unsigned(index % shape.x), unsigned(row % shape.y), unsigned(row / shape.y)};
}

void become(unsigned index) { threadIdx = unravel(thread = index, blockDim); }

// Where no thread ever waits, the first fiber runs them all in a plain loop.
void fiber_main() {
  if (!_setjmp(fibers[fibers_made].start)) _longjmp(scheduler, 1);
  kernel->entry(parameters);
  while (!cooperative && thread + 1 < thread_count) {
    become(thread + 1);
    kernel->entry(parameters);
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

void suspend(State state) {
  fibers[thread].state = state;
  if (!_setjmp(fibers[thread].resume)) _longjmp(scheduler, 1);
}

// Completes the shuffles that have all their lanes; returns whether there were any.
bool finish_warp_calls(unsigned first, unsigned count) {
  Fiber* lanes = fibers + first;
  unsigned waiting = 0, absent = 0;
  for (unsigned lane = 0; lane < count; ++lane) {
    waiting |= unsigned(lanes[lane].state == IN_WARP_CALL) << lane;
    absent |= unsigned(lanes[lane].state == AT_BARRIER) << lane;
  }
  bool finished = false;
  for (unsigned lane = 0; lane < count; ++lane) {
    Fiber& fiber = lanes[lane];
    if (!(waiting >> lane & 1) || fiber.mask & absent) continue;
    if (fiber.source < 0) {
      warp_synced[first / WARP] = ++now;
    } else {  // a lane that takes no part has no value to give
      bool present = (waiting & fiber.mask) >> fiber.source & 1;
      fiber.received = present ? lanes[fiber.source].offered : ~0ull;
    }
    fiber.state = READY;
    finished = true;
  }
  if (waiting && !finished) fail(STUCK);
  return finished;
}

void synchronize_block() {
  block_synced = ++now;
  std::fill(std::begin(warp_synced), std::end(warp_synced), now);
}

// Each thread runs as far as it can before the next one starts.
void run_block() {
  memset(kernel->shared, 0xFF, kernel->end - kernel->shared);
  memset(cw_dynamic_shared, 0xFF, dynamic_size);
  unsigned count = cooperative ? thread_count : 1;
  for (unsigned t = 0; t < count; ++t) fibers[t].state = FRESH;
  for (bool more = true; more;) {
    synchronize_block();
    for (unsigned first = 0; first < count; first += WARP) {
      unsigned lanes = std::min(WARP, count - first);
      do {
        for (unsigned t = first; t < first + lanes; ++t)
          if (fibers[t].state <= READY) resume(t);
      } while (cooperative && finish_warp_calls(first, lanes));
    }
    more = false;
    for (unsigned t = 0; t < count; ++t)
      if (fibers[t].state == AT_BARRIER) fibers[t].state = READY, more = true;
  }
}

}  // namespace

extern "C" {

void cw_launch(const cw_kernel* launched, const cw_dim3* dimensions, size_t shared, void** values,
               int waits, const cw_range* live, size_t live_count, cw_report* result) {
  kernel = launched, parameters = values, cooperative = waits, report = result;
  ranges = live, ranges_end = live + live_count, dynamic_size = shared;
  gridDim = dimensions[0], blockDim = dimensions[1];
  thread_count = blockDim.x * blockDim.y * blockDim.z;
  memset(recent, 0, sizeof recent);
  shadows.resize(std::max<size_t>(shadows.size(), kernel->end - kernel->shared + shared));
  while (fibers_made < (cooperative ? thread_count : 1)) make_fiber();

  struct sigaction on_division = {}, previous;
  on_division.sa_handler = [](int) { fail(BAD_DIVISION); };
  on_division.sa_flags = SA_NODEFER;
  sigaction(SIGFPE, &on_division, &previous);
  if (!_setjmp(abandon)) {
    // Backwards, since nothing may depend on the order of the blocks.
    for (uint64_t index = uint64_t(gridDim.x) * gridDim.y * gridDim.z; index--;) {
      block = index, blockIdx = unravel(index, gridDim);
      run_block();
    }
  }
  sigaction(SIGFPE, &previous, nullptr);
}

void cw_barrier() { suspend(AT_BARRIER); }

unsigned long long cw_shuffle(unsigned mask, unsigned long long value, int source_lane) {
  Fiber& fiber = fibers[thread];
  fiber.mask = mask, fiber.offered = value, fiber.source = source_lane;
  suspend(IN_WARP_CALL);
  return fiber.received;
}

void cw_warp_barrier(unsigned mask) { cw_shuffle(mask, 0, -1); }

void cw_check_atomic(void* address, size_t size) {
  if (uintptr_t(address) % size) fail(MISALIGNED, uintptr_t(address), size);
  check(address, size, true, true);
}

float cw_widen_float16(unsigned short bits) {
  int exponent = bits >> 10 & 31, fraction = bits & 1023;
  float magnitude = exponent == 31 ? (fraction ? NAN : INFINITY)
                    : exponent     ? (1024 + fraction) * float(1 << exponent) * 0x1p-25f
                                   : fraction * 0x1p-24f;
  return bits >> 15 ? -magnitude : magnitude;
}

unsigned short cw_narrow_to_float16(float value) {
  if (isnan(value)) return 0x7FFF;
  float magnitude = std::min(fabsf(value), 65536.f);  // which comes out as infinity
  int exponent = std::max(ilogbf(magnitude), -14);
  int steps = rintf(ldexpf(magnitude, 10 - exponent));  // ties to even; may carry into the exponent
  return (signbit(value) ? 0x8000 : 0) | (((exponent + 14) << 10) + steps);
}

// What g++ calls under -fsanitize=thread,alignment.

#define CW_ACCESS(size)                                        \
  void __tsan_read##size(void* at) { check(at, size, false); } \
  void __tsan_write##size(void* at) { check(at, size, true); }
CW_ACCESS(1) CW_ACCESS(2) CW_ACCESS(4) CW_ACCESS(8) CW_ACCESS(16)
void __tsan_read_range(void* at, size_t size) { check(at, size, false); }
void __tsan_write_range(void* at, size_t size) { check(at, size, true); }
void __tsan_init() {}
void __tsan_func_entry(void*) {}
void __tsan_func_exit() {}

struct cw_mismatch {
  const char* file;
  unsigned line, column;
  void* type;
  unsigned char log_alignment;
};
void __ubsan_handle_type_mismatch_v1(cw_mismatch* mismatch, uintptr_t at) {
  fail(MISALIGNED, at, size_t(1) << mismatch->log_alignment);
}
}
