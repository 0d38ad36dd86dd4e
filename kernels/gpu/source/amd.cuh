// The primitives of AMD's RDNA cards, in waves of 32: the names that cuda.cuh documents. RDNA is the generation, 2 to
// 4. The emulator compiles this file too, with models of the built-in functions.
#pragma once
#include "types.cuh"

#ifdef __AMDGCN__
// The number of blocks sets only the most waves for each of a unit's two SIMDs. To save registers for more than that, which
// shared memory has no room for, the compiler would make loads wait for each other.
constexpr int most_waves(int threads, int blocks = 32) {
    const int waves = threads * blocks / 64, with_all_registers = RDNA == 2 ? 4 : 6;
    return waves < with_all_registers ? with_all_registers : waves < 16 ? waves : 16;
}
#define THREADS_OF(threads, ...) threads
#define KERNEL(...)                                                                                \
    extern "C" __global__ __attribute__((amdgpu_flat_work_group_size(1, THREADS_OF(__VA_ARGS__)), \
                                         amdgpu_waves_per_eu(1, most_waves(__VA_ARGS__)))) void
#define DEVICE __device__ inline __attribute__((always_inline))
#define IN_SPACE(n) __attribute__((address_space(n)))

template <class T = u8> DEVICE T* dynamic_shared() {
    extern __shared__ __attribute__((aligned(128))) u8 dynamic_shared_bytes[];
    return (T*)dynamic_shared_bytes;
}

template <class T> DEVICE T* in_global(T* p) { return (T*)(IN_SPACE(1) T*)(u64)p; }
DEVICE void trap() { __builtin_trap(); }
DEVICE u32 shared_address(const void* p) { return (u32)(u64)(IN_SPACE(3) const void*)p; }
template <class T> DEVICE T load_shared(u32 address, u32 offset) {
    return *(IN_SPACE(3) const T*)((IN_SPACE(3) const u8*)(u64)address + offset);
}

// HIP's is assigned as a block of bytes, which keeps an array of them on the stack.
#define uint4 Words4
struct alignas(16) Words4 {
    typedef u32 Whole __attribute__((vector_size(16)));
    u32 x, y, z, w;
    DEVICE Words4& operator=(const Words4& other) { return *(Whole*)this = *(const Whole*)&other, *this; }
};

// ROCm's versions differ in which of these they have.
#define __ldg(p) (*in_global(p))
#define __syncwarp sync_wave
#endif

// A wave's lanes run in step, so only the compiler has to be held back.
DEVICE void sync_wave() {
    __builtin_amdgcn_fence(__ATOMIC_RELEASE, "wavefront");
    __builtin_amdgcn_wave_barrier();
    __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "wavefront");
}

#define BITS_AS(T, x) __builtin_bit_cast(T, x)

// ---- Half precision

typedef _Float16 Halves2 __attribute__((vector_size(4)));

DEVICE float half_to_float(u16 h) { return BITS_AS(_Float16, h); }
DEVICE u16 float_to_half(float x) { return BITS_AS(u16, (_Float16)x); }
DEVICE u32 pack_halves(float low, float high) { return BITS_AS(u32, (Halves2{(_Float16)low, (_Float16)high})); }

DEVICE u32 pack_halves_saturating(float low, float high) {
    return pack_halves(fminf(fmaxf(low, -65504.f), 65504.f), fminf(fmaxf(high, -65504.f), 65504.f));
}

DEVICE u32 half2_add(u32 a, u32 b) { return BITS_AS(u32, BITS_AS(Halves2, a) + BITS_AS(Halves2, b)); }
DEVICE u32 half2_sub(u32 a, u32 b) { return BITS_AS(u32, BITS_AS(Halves2, a) - BITS_AS(Halves2, b)); }
DEVICE u32 half2_mul(u32 a, u32 b) { return BITS_AS(u32, BITS_AS(Halves2, a) * BITS_AS(Halves2, b)); }
DEVICE u32 half2_fma(u32 a, u32 b, u32 c) {
    return BITS_AS(u32, __builtin_elementwise_fma(BITS_AS(Halves2, a), BITS_AS(Halves2, b), BITS_AS(Halves2, c)));
}

// ---- Bits and bytes

#if RDNA == 2
DEVICE int dp4a(u32 a, u32 b, int c) { return __builtin_amdgcn_sdot4(a, b, c, false); }
// No instruction mixes signs, so 128 is taken off each byte and its share put back.
DEVICE int dp4a_unsigned(u32 a, u32 b, int c) { return dp4a(a ^ 0x80808080, b, c) - dp4a(0x80808080, b, 0); }
#else
DEVICE int dp4a(u32 a, u32 b, int c) { return __builtin_amdgcn_sudot4(true, a, true, b, c, false); }
DEVICE int dp4a_unsigned(u32 a, u32 b, int c) { return __builtin_amdgcn_sudot4(false, a, true, b, c, false); }
#endif

// The instruction takes a byte for each nibble, and has the signs of odd bytes only. All but the instruction folds away
// for a constant selector, and the work on signs wherever the compiler sees that none is asked for.
DEVICE u32 byte_perm(u32 low, u32 high, u32 selector) {
    const u32 pairs = (selector & 0xff) | (selector & 0xff00) << 8, each = pairs | pairs << 4;
    const u32 bytes = __builtin_amdgcn_perm(high, low, each & 0x07070707), signs = each >> 3 & 0x01010101;
    return (bytes & ~(signs * 255)) | (bytes >> 7 & signs) * 255;
}

DEVICE u32 funnel_shift_right(u32 low, u32 high, u32 shift) { return __builtin_amdgcn_alignbit(high, low, shift); }

// ---- Approximate functions

DEVICE float fast_exp2(float x) { return __builtin_amdgcn_exp2f(x); }
DEVICE float fast_log2(float x) { return __builtin_amdgcn_logf(x); }
DEVICE float fast_rsqrt(float x) { return __builtin_amdgcn_rsqf(x); }
DEVICE float fast_reciprocal(float x) { return __builtin_amdgcn_rcpf(x); }
// The instructions take turns, not radians.
DEVICE float fast_sin(float x) { return __builtin_amdgcn_sinf(x * 0.15915494309189535f); }
DEVICE float fast_cos(float x) { return __builtin_amdgcn_cosf(x * 0.15915494309189535f); }

// ---- Warps

// x of lane ^ MASK, within 16 lanes and at the cost of a move. Their quads that BANKS lacks get `own`.
template <int MASK, int BANKS = 15, class T> DEVICE T from_neighbour(T x, T own = 0) {
    constexpr int ROW_XMASK = 0x160;
    const int old = BITS_AS(int, own), bits = BITS_AS(int, x);
    return BITS_AS(T, (int)__builtin_amdgcn_update_dpp(old, bits, ROW_XMASK + MASK, 15, BANKS, true));
}

template <class T> DEVICE T shuffle(T x, int lane) {
    // This leaves the result in a scalar register, which is what callers with a constant lane are after.
    if (__builtin_constant_p(lane)) return BITS_AS(T, (int)__builtin_amdgcn_readlane(BITS_AS(int, x), lane & 31));
    return BITS_AS(T, (int)__builtin_amdgcn_ds_bpermute((lane & 31) * 4, BITS_AS(int, x)));
}

// All lanes give the same mask.
template <class T> DEVICE T shuffle_xor(T x, int mask) {
    const u32 bits = BITS_AS(u32, x);
    // The compiler does not unroll a reduction's loop if this choice is made for a mask that it does not know yet.
    switch (__builtin_constant_p(mask) ? mask : 0) {
    case 1: return from_neighbour<1>(x);
    case 2: return from_neighbour<2>(x);
    case 4: return from_neighbour<4>(x);
    case 8: return from_neighbour<8>(x);
    case 16: return BITS_AS(T, (u32)__builtin_amdgcn_permlanex16(bits, bits, 0x76543210, 0xfedcba98, false, false));
    default: return shuffle(x, threadIdx.x ^ mask);
    }
}

template <class T> DEVICE T shuffle_up(T x, int by) {
    return shuffle(x, threadIdx.x - (threadIdx.x % 32 >= by ? by : 0));
}
template <class T> DEVICE T shuffle_down(T x, int by) {
    return shuffle(x, threadIdx.x + (threadIdx.x % 32 + by < 32 ? by : 0));
}
DEVICE u32 ballot(bool vote) { return __builtin_amdgcn_ballot_w32(vote); }

#include "amd_matrix.cuh"

// ---- Memory

// RDNA 2 to 4 cannot prefetch for a lane.
DEVICE void prefetch_l2(const void*) {}
DEVICE void prefetch_l1(const void*) {}

template <class T> DEVICE T load_volatile(const T* p) {
    return __hip_atomic_load(p, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_SYSTEM);
}
DEVICE float4 load_volatile(const float4* p) {
    const float* x = (const float*)p;
    return {load_volatile(x), load_volatile(x + 1), load_volatile(x + 2), load_volatile(x + 3)};
}
template <class T> DEVICE void store_volatile(T* p, T value) {
    __hip_atomic_store(p, value, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_SYSTEM);
}

DEVICE void fence_device() { __builtin_amdgcn_fence(__ATOMIC_ACQ_REL, "agent"); }
DEVICE void fence_system() { __builtin_amdgcn_fence(__ATOMIC_ACQ_REL, ""); }

#define ATOMIC(name, builtin) \
    template <class T> DEVICE T name(T* p, T x) { return builtin(p, x, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT); }
ATOMIC(atomic_add, __hip_atomic_fetch_add)
ATOMIC(atomic_max, __hip_atomic_fetch_max)
ATOMIC(atomic_min, __hip_atomic_fetch_min)
ATOMIC(atomic_or, __hip_atomic_fetch_or)
ATOMIC(atomic_exchange, __hip_atomic_exchange)
#undef ATOMIC

template <class T> DEVICE T atomic_compare_exchange(T* p, T expected, T x) {
    __hip_atomic_compare_exchange_strong(p, &expected, x, __ATOMIC_RELAXED, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT);
    return expected;
}

// ---- Time

// The counter runs at 100 MHz.
DEVICE u64 nanoseconds() {
#if RDNA == 2
    return 10 * __builtin_amdgcn_s_memrealtime();
#else
    constexpr int GET_REALTIME = 0x83;
    return 10 * __builtin_amdgcn_s_sendmsg_rtnl(GET_REALTIME);
#endif
}

// About 64 cycles, however long is asked for.
DEVICE void sleep_nanoseconds(u32) { __builtin_amdgcn_s_sleep(1); }
