// The primitives of cuda.cuh on the CPU, modelled from the PTX ISA document.
#pragma once
#include "emulator/dialect.cuh"

// ---- Half precision

inline float half_to_float(u16 h) { return __builtin_bit_cast(_Float16, h); }
inline u16 float_to_half(float x) { return __builtin_bit_cast(u16, (_Float16)x); }
inline u32 pack_halves(float low, float high) { return float_to_half(low) | (u32)float_to_half(high) << 16; }

inline u32 pack_halves_saturating(float low, float high) {
    auto clamp = [](float x) { return x > 65504.f ? 65504.f : x < -65504.f ? -65504.f : x; };
    return pack_halves(clamp(low), clamp(high));
}

inline u32 half2_fma(u32 a, u32 b, u32 c) {
    auto at = [=](int bit) { return half_to_float(a >> bit) * half_to_float(b >> bit) + half_to_float(c >> bit); };
    return pack_halves(at(0), at(16));
}
inline u32 half2_add(u32 a, u32 b) { return half2_fma(a, 0x3c003c00, b); }
inline u32 half2_sub(u32 a, u32 b) { return half2_add(a, b ^ 0x80008000); }
inline u32 half2_mul(u32 a, u32 b) { return half2_fma(a, b, 0x80008000); }

// ---- Bits and bytes

template <class A> int dot_of_bytes(u32 a, u32 b) {
    return (A)a * (i8)b + (A)(a >> 8) * (i8)(b >> 8) + (A)(a >> 16) * (i8)(b >> 16) + (A)(a >> 24) * (i8)(b >> 24);
}
inline int dp4a(u32 a, u32 b, int c) { return c + dot_of_bytes<i8>(a, b); }
inline int dp4a_unsigned(u32 a, u32 b, int c) { return c + dot_of_bytes<u8>(a, b); }

inline u32 byte_perm(u32 low, u32 high, u32 selector) {
    u32 result = 0;
    for (int i = 0; i < 4; i++, selector >>= 4) {
        i8 byte = ((u64)high << 32 | low) >> (selector & 7) * 8;
        result |= (u32)(u8)(selector & 8 ? byte >> 7 : byte) << i * 8;
    }
    return result;
}

inline u32 funnel_shift_right(u32 low, u32 high, u32 shift) { return ((u64)high << 32 | low) >> shift % 32; }

// ---- Approximate functions

inline float fast_exp2(float x) { return x < -126.f ? 0.f : exp2f(x); }
inline float fast_log2(float x) { return log2f(x); }
inline float fast_rsqrt(float x) { return rsqrtf(x); }
inline float fast_reciprocal(float x) { return 1.f / x; }
inline float fast_sin(float x) { return sinf(x); }
inline float fast_cos(float x) { return cosf(x); }

// ---- Warps and matrix units

namespace emulator {

// Posts `x`, and returns out[0] for this lane once `finish` has seen every lane's.
template <class Finish> UNCHECKED u32 exchange(const char* collective, u32 x, Finish finish) {
    Warp& warp = *self->warp;
    warp.in[0][self->lane] = x;
    if (meet(collective)) finish(warp);
    return warp.out[0][self->lane];
}

[[gnu::noinline]] UNCHECKED u32 shuffle(u32 x, u32 from) {
    self->warp->in[1][self->lane] = from % 32;
    return exchange("shuffle", x, [](Warp& warp) {
        for (int lane = 0; lane < 32; lane++) {
            u32 from = warp.in[1][lane] % 32;
            warp.out[0][lane] = warp.present >> from & 1 ? warp.in[0][from] : ~0u;
        }
    });
}

template <class T, class Combine> [[gnu::noinline]] T reduce(const char* collective, T x, Combine combine) {
    return exchange(collective, x, [=](Warp& warp) {
        T all = x;
        for (u32 lane = 0; lane < 32; lane++)
            if (lane != self->lane && warp.present >> lane & 1) all = combine(all, (T)warp.in[0][lane]);
        for (u32& out : warp.out[0]) out = all;
    });
}

UNCHECKED bool meet_all(const char* collective) {
    if (self->warp->barrier.members != 32) fail("a warp lacks lanes for ", collective);
    return meet(collective);
}

UNCHECKED void check_shared(const void* p, const char* user) {
    auto within = [p](const void* at, u64 bytes) { return (u64)p >= (u64)at && (u64)p + 16 <= (u64)at + bytes; };
    const Run& run = *self->block->run;
    if ((u64)p % 16 || !(within(run.shared, run.shared_bytes) || within(__bss_start, (u64)_end - (u64)__bss_start)))
        fail("not 16 aligned bytes of shared memory in ", user);
}

[[gnu::noinline]] UNCHECKED void load_matrices(u32* m, int count, const void* row, bool transposed) {
    Warp& warp = *self->warp;
    // Turing wants a valid address even from the lanes whose address is not used.
    check_shared(row, "ldmatrix");
    warp.pointers[self->lane] = (void*)row;
    if (meet_all("ldmatrix")) {
        for (int i = 0; i < count; i++) {
            u16** rows = (u16**)warp.pointers + 8 * i;
            for (int g = 0; g < 8; g++) {
                if (!transposed) __builtin_memcpy(&warp.out[i][4 * g], rows[g], 16);
                else for (int t = 0; t < 4; t++)
                    warp.out[i][4 * g + t] = rows[2 * t][g] | (u32)rows[2 * t + 1][g] << 16;
            }
        }
    }
    for (int i = 0; i < count; i++) m[i] = warp.out[i][self->lane];
}

// Four neighbouring lanes hold, in one register, 8 consecutive values along k of a row of A or a column of B.
[[gnu::noinline]] UNCHECKED void multiply(float* c, const u32* a, const u32* b, int eighths) {
    using Floats [[gnu::vector_size(32)]] = float;
    using Halves [[gnu::vector_size(16)]] = short;
    Warp& warp = *self->warp;
    for (int i = 0; i < 2 * eighths; i++) warp.in[i][self->lane] = a[i];
    for (int i = 0; i < eighths; i++) warp.in[4 + i][self->lane] = b[i];
    warp.pointers[self->lane] = c;
    if (!meet_all("mma")) return;

    Floats sums[16] = {};
    for (int part = 0; part < eighths; part++) {
        Floats b_rows[8];
        for (int n = 0; n < 8; n++) {
            Floats column = __builtin_ia32_vcvtph2ps256(((Halves*)warp.in[4 + part])[n]);
            _Pragma("GCC unroll 8") for (int k = 0; k < 8; k++) ((float*)b_rows)[8 * k + n] = column[k];
        }
        for (int row = 0; row < 16; row++) {
            Floats a_row = __builtin_ia32_vcvtph2ps256(((Halves*)warp.in[2 * part + row / 8])[row % 8]);
            Floats sum = sums[row];
            _Pragma("GCC unroll 8") for (int k = 0; k < 8; k++) sum += a_row[k] * b_rows[k];
            sums[row] = sum;
        }
    }
    for (int lane = 0; lane < 32; lane++) {
        float *to = (float*)warp.pointers[lane], *from = (float*)sums + 2 * lane;
        to[0] += from[0], to[1] += from[1], to[2] += from[64], to[3] += from[65];
    }
}

// The target is spoiled at once and gets its bytes at the wait: the worst that a card may do.
[[gnu::noinline]] UNCHECKED void begin_copy(void* to, const void* from, bool valid) {
    check_shared(to, "copy_async");
    if ((u64)from % 16) fail("misaligned source of copy_async");
    if (self->copies_begun - self->copies_ended == MAX_COPIES) fail("too many copies without a copy_wait");
    Copy& copy = self->copies[self->copies_begun++ % MAX_COPIES];
    copy = {to, {}, self->copy_groups};
    if (valid) __builtin_memcpy(copy.bytes, from, 16);
    __builtin_memset(to, POISON, 16);
}

[[gnu::noinline]] UNCHECKED void end_copies(u32 pending) {
    for (; self->copies_ended != self->copies_begun; self->copies_ended++) {
        Copy& copy = self->copies[self->copies_ended % MAX_COPIES];
        if (copy.group + pending >= self->copy_groups) break;
        __builtin_memcpy(copy.to, copy.bytes, 16);
    }
}

} // namespace emulator

template <class T> T shuffle(T x, int lane) {
    return __builtin_bit_cast(T, emulator::shuffle(__builtin_bit_cast(u32, x), lane));
}
template <class T> T shuffle_xor(T x, int mask) { return shuffle(x, threadIdx.x ^ mask); }
template <class T> T shuffle_up(T x, int by) { return shuffle(x, threadIdx.x - (threadIdx.x % 32 >= by ? by : 0)); }
template <class T> T shuffle_down(T x, int by) {
    return shuffle(x, threadIdx.x + (threadIdx.x % 32 + by < 32 ? by : 0));
}
inline u32 ballot(bool vote) {
    return emulator::reduce("ballot", (u32)vote << threadIdx.x % 32, [](u32 a, u32 b) { return a | b; });
}

#if HAS_REDUX
template <class T> T redux_sum(T x) { return emulator::reduce("redux_sum", x, [](T a, T b) { return a + b; }); }
template <class T> T redux_max(T x) { return emulator::reduce("redux_max", x, max<T, T>); }
template <class T> T redux_min(T x) { return emulator::reduce("redux_min", x, min<T, T>); }
#endif

template <int N> void ldmatrix(u32 (&m)[N], const void* row, u32 offset = 0) {
    emulator::load_matrices(m, N, (const u8*)row + offset, false);
}
template <int N> void ldmatrix_transposed(u32 (&m)[N], const void* row, u32 offset = 0) {
    emulator::load_matrices(m, N, (const u8*)row + offset, true);
}

inline void mma_k8(float (&c)[4], u32 a0, u32 a1, u32 b) {
    u32 a[] = {a0, a1};
    emulator::multiply(c, a, &b, 1);
}

#if HAS_MMA_K16
inline void mma_k16(float (&c)[4], const u32 (&a)[4], u32 b0, u32 b1) {
    u32 b[] = {b0, b1};
    emulator::multiply(c, a, b, 2);
}
#endif

// ---- Memory

#if HAS_ASYNC_COPY
inline void copy_async(void* to, const void* from, bool valid = true) { emulator::begin_copy(to, from, valid); }
inline void copy_commit() { emulator::self->copy_groups++; }
template <int PENDING = 0> void copy_wait() { emulator::end_copies(PENDING); }
#endif

inline void prefetch_l2(const void*) {}
inline void prefetch_l1(const void*) {}
inline float4 load_volatile(const float4* p) { return emulator::spin(), *p; }
template <class T> T load_volatile(const T* p) { return emulator::spin(), +*(const volatile T*)p; }
template <class T> void store_volatile(T* p, T value) { *(volatile T*)p = value; }
inline void fence_device() { __atomic_thread_fence(__ATOMIC_SEQ_CST); }
inline void fence_system() { fence_device(); }

template <class T> T atomic_add(T* p, T x) { return emulator::update(p, [=](T old) { return old + x; }); }
template <class T> T atomic_max(T* p, T x) { return emulator::update(p, [=](T old) { return max(old, x); }); }
template <class T> T atomic_min(T* p, T x) { return emulator::update(p, [=](T old) { return min(old, x); }); }
template <class T> T atomic_or(T* p, T x) { return emulator::update(p, [=](T old) { return old | x; }); }
template <class T> T atomic_exchange(T* p, T x) { return emulator::update(p, [=](T) { return x; }); }
template <class T> T atomic_compare_exchange(T* p, T expected, T x) {
    return emulator::spin(), emulator::update(p, [=](T old) { return old == expected ? x : old; });
}

// ---- Time and order

inline u64 nanoseconds() { return emulator::spin(), emulator::now(); }
inline void sleep_nanoseconds(u32) { emulator::spin(); }

#if HAS_DEPENDENT_LAUNCH
inline void dependent_release() {}
inline void dependent_wait() {
    emulator::self->block->waited = true;
    emulator::hold_if_early();
}
#endif
