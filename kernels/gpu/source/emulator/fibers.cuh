// Runs a launch on one x86-64 thread: blocks in order, and a block's threads as fibers that switch only where they
// wait. A warp runs as far as it can before the next one starts, and odd blocks take their warps backward, so that a
// missing barrier shows as a wrong result. No system header is included, since a kernel should compile in a fraction of
// a second.
#pragma once
#include "types.cuh"

extern "C" {
int snprintf(char*, unsigned long, const char*, ...);
int usleep(unsigned);
int clock_gettime(int, i64 (*)[2]);
// Set by the linker. Nothing here is a global variable, so what lies between them is the kernel's static shared memory.
[[gnu::visibility("hidden")]] extern char __bss_start[], _end[];
}

#define UNCHECKED [[gnu::no_sanitize("undefined")]] inline

namespace emulator {

struct Thread;
register Thread* self asm("r15");

struct Index {
    u32 x, y, z;
};

// The twin of `Run` in src/emulator/kernel.rs.
struct Run {
    const void* const* args;
    const u64* arg_sizes;
    u8* arena; // ARENA bytes, for a Block and then its stacks.
    u8* shared;
    u64 arg_count, shared_bytes, threads, grid[3];
    u64 dependent; // Whether the launch may overlap the kernel before it.
    u64 early;     // Whether that kernel has yet to run: then the first block runs up to its wait, and is kept.
    u64 resumed;   // Whether there has been such an early call.
    char failure[256];
};

constexpr int MAX_THREADS = 1024, MAX_COPIES = 256, POISON = 0xff;
constexpr u64 STACK = 64 << 10, ARENA = 80 << 20;
constexpr u64 SPIN_LIMIT_NS = 120'000'000'000;

struct Barrier {
    int members, waiting;
    Thread* first;
};

struct Warp {
    Barrier barrier;
    const char* collective; // What the waiting lanes have called.
    u32 present;            // Those lanes, as a mask.
    alignas(32) u32 in[6][32], out[4][32];
    void* pointers[32];
};

struct Copy {
    void* to;
    u8 bytes[16];
    u32 group;
};

struct Block;
struct Thread {
    void* stack;
    Thread* next;
    Block* block;
    Warp* warp;
    Copy* copies;
    Index index;
    u32 lane, spins, copies_begun, copies_ended, copy_groups;
};

struct Block {
    Run* run;
    void (*kernel)(const void* const*);
    Index index, size, grid;
    Thread host, *ready, *held;
    Barrier barrier;
    bool waited;
    u64 first_spin;
    Warp warps[MAX_THREADS / 32];
    Thread threads[MAX_THREADS];
    Copy copies[MAX_THREADS][MAX_COPIES];
};
static_assert(sizeof(Block) + (MAX_THREADS + 1) * (STACK + 192) <= ARENA);

extern "C" [[gnu::visibility("hidden")]] void switch_stacks(void** from, void* to);
asm(".text; switch_stacks: push %rbx; push %rbp; push %r12; push %r13; push %r14; mov %rsp, (%rdi);"
    "mov %rsi, %rsp; pop %r14; pop %r13; pop %r12; pop %rbp; pop %rbx; ret");

UNCHECKED void switch_to(Thread* next) {
    Thread* from = self;
    self = next;
    if (next != from) switch_stacks(&from->stack, next->stack);
}

// Abandons the launch.
[[gnu::noinline]] UNCHECKED void fail(const char* what, const char* where = "", u64 number = 0) {
    Block& block = *self->block;
    snprintf(block.run->failure, sizeof(Run::failure), "%s%s%s%.0llu, in thread %u of block (%u, %u, %u)", what, where,
             *where && number ? ":" : "", number, self->index.x, block.index.x, block.index.y, block.index.z);
    switch_to(&block.host);
}

UNCHECKED void push(Thread*& list, Thread* thread) {
    thread->next = list;
    list = thread;
}

// Leaves this thread until something makes it ready again.
UNCHECKED void suspend() {
    Block& block = *self->block;
    Thread* next = block.ready;
    if (next) block.ready = next->next;
    else if (block.barrier.members && !block.held) fail("deadlock: threads wait at different barriers or collectives");
    switch_to(next ? next : &block.host);
}

UNCHECKED void open(Barrier& barrier) {
    for (; barrier.waiting; barrier.waiting--) {
        Thread* thread = barrier.first;
        barrier.first = thread->next;
        push(self->block->ready, thread);
    }
}

// Returns true at once to the last thread to arrive. The others go on only after that one has stopped.
[[gnu::noinline]] UNCHECKED bool arrive(Barrier& barrier) {
    if (barrier.waiting + 1 == barrier.members) return open(barrier), true;
    barrier.waiting++;
    push(barrier.first, self);
    return suspend(), false;
}

// Meets the warp's other lanes. The last one gets true, and works out `out` for all from their `in`.
UNCHECKED bool meet(const char* collective) {
    Warp& warp = *self->warp;
    if (!warp.barrier.waiting) warp.present = 0, warp.collective = collective;
    if (warp.collective != collective) fail("a warp diverges at ", collective);
    warp.present |= 1u << self->lane;
    return arrive(warp.barrier);
}

UNCHECKED void hold_if_early() {
    if (!self->block->run->early) return;
    push(self->block->held, self);
    suspend();
}

inline u64 now() {
    i64 time[2];
    clock_gettime(1, &time);
    return time[0] * 1'000'000'000 + time[1];
}

// For each step of what may be a spin: now and then, lets the block's other threads and the host run.
[[gnu::noinline]] UNCHECKED void spin() {
    if (++self->spins % 512) return;
    hold_if_early();
    Block& block = *self->block;
    if (!block.first_spin) block.first_spin = now();
    if (now() - block.first_spin > SPIN_LIMIT_NS) fail("a spin does not end");
    usleep(20);
    Thread** end = &block.ready;
    while (*end) end = &(*end)->next;
    push(*end, self);
    suspend();
}

// Blocks of one launch never overlap, but the host and other streams may race with them.
template <class T, class Update> T update(T* p, Update next) {
    T old = *p, value;
    do value = next(old);
    while (!__atomic_compare_exchange(p, &old, &value, false, __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST));
    return old;
}

UNCHECKED void thread_main() {
    Block& block = *self->block;
    block.kernel(block.run->args);
    Barrier& warp = self->warp->barrier;
    if (warp.waiting) fail("a lane ends while its warp is at ", self->warp->collective);
    warp.members--;
    if (--block.barrier.members == block.barrier.waiting) open(block.barrier);
    suspend();
}

UNCHECKED void start(Block& block, u64 number) {
    Run& run = *block.run;
    u32 threads = run.threads, warps = (threads + 31) / 32;
    u64 line = number / run.grid[0];
    block.index = {u32(number % run.grid[0]), u32(line % run.grid[1]), u32(line / run.grid[1])};
    block.barrier = {(int)threads};
    block.ready = block.held = nullptr;
    block.first_spin = 0;
    __builtin_memset(run.shared, POISON, run.shared_bytes);
    __builtin_memset(__bss_start, POISON, (u64)_end - (u64)__bss_start);
    for (u32 w = 0; w < warps; w++) block.warps[w].barrier = {};
    for (u32 i = 0; i < threads; i++) {
        u32 t = number % 2 ? i : threads - 1 - i;
        // The odd stride keeps the stacks' tops out of each other's cache sets.
        void** top = (void**)(run.arena + ARENA - t * (STACK + 192));
        top[-2] = (void*)thread_main;
        block.threads[t] = {top - 7, nullptr, &block, &block.warps[t / 32], block.copies[t], {t, 0, 0}, t % 32};
        block.warps[t / 32].barrier.members++;
        push(block.ready, &block.threads[t]);
    }
}

UNCHECKED void run_blocks(Block& block) {
    Run& run = *block.run;
    for (u64 number = 0; number < run.grid[0] * run.grid[1] * run.grid[2]; number++) {
        if (number || !run.resumed) start(block, number);
        while (Thread* thread = block.held) block.held = thread->next, push(block.ready, thread);
        suspend();
        if (run.early || *run.failure) return;
    }
    // Otherwise the next kernel's wait would not cover the kernels before this one.
    if (run.dependent && !block.waited) fail("a dependent launch never calls dependent_wait");
}

template <int... I> struct Indices {};
template <class... Params, int... I> void call(void (*kernel)(Params...), const void* const* args, Indices<I...>) {
    kernel(*(Params*)args[I]...);
}

template <auto KERNEL, class... Params> UNCHECKED void launch(Run& run, u64 max_threads, void (*)(Params...)) {
    Thread* saved = self;
    Block& block = *(Block*)run.arena;
    block.run = &run;
    block.kernel = [](const void* const* args) { call(KERNEL, args, Indices<__integer_pack(sizeof...(Params))...>()); };
    block.size = {(u32)run.threads, 1, 1};
    block.grid = {(u32)run.grid[0], (u32)run.grid[1], (u32)run.grid[2]};
    block.waited &= run.resumed;
    block.host.block = &block;
    self = &block.host;

    const u64 sizes[] = {sizeof(Params)..., 0};
    if (run.arg_count != sizeof...(Params)) fail("the number of arguments should be ", "", sizeof...(Params));
    for (u64 i = 0; i < run.arg_count && !*run.failure; i++)
        if (run.arg_sizes[i] != sizes[i]) fail("wrong size of argument ", "", i + 1);
    if (run.threads > max_threads) fail("the launch bound is ", "", max_threads);
    if (!*run.failure) run_blocks(block);
    self = saved;
}

// The start of what the compiler's checks pass to their handlers.
struct Location {
    const char* file;
    u32 line;
};

} // namespace emulator

#define EXPORT extern "C" [[gnu::visibility("default")]]

// The driver appends this to a kernel's text.
#define EMULATE(name) \
    EXPORT void emulate(emulator::Run* run) { emulator::launch<name>(*run, launch_bounds[0], name); }

// Padding between the two symbols is less than 8 bytes.
EXPORT u64 emulated_static_shared() { return ((u64)_end - (u64)__bss_start) / 8 * 8; }

// For the driver's signal handler, which does not know which of a launch's threads was running.
EXPORT void emulated_fault(emulator::Thread* thread, const char* what) {
    emulator::self = thread;
    emulator::fail(what);
}

extern "C" void __ubsan_handle_type_mismatch_v1(void* at, void*) {
    emulator::fail("misaligned access at ", ((emulator::Location*)at)->file, ((emulator::Location*)at)->line);
}

extern "C" void __ubsan_handle_out_of_bounds(void* at, void*) {
    emulator::fail("index out of bounds at ", ((emulator::Location*)at)->file, ((emulator::Location*)at)->line);
}
