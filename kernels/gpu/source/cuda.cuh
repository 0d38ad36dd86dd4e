// The primitives of NVIDIA cards. Another vendor's header defines the same names; prelude.cuh builds on them.
//
// Kernels may also use what CUDA and HIP share without headers: threadIdx and its kin, __shared__, __syncthreads,
// __syncwarp, float2, float4, uint2, uint4, int2, int4, min, max, the float functions of <math.h>, __popc, __ffs,
// __clz, and the __float_as_uint family.
#pragma once
#include "types.cuh"

// `KERNEL(threads) name(..)` or `KERNEL(threads, blocks per SM) name(..)`.
#define KERNEL(...) extern "C" __global__ void __launch_bounds__(__VA_ARGS__)
#define DEVICE __device__ __forceinline__

// The launch's dynamic shared memory, aligned to 128 bytes.
template <class T = u8> DEVICE T* dynamic_shared() {
    extern __shared__ __align__(128) u8 dynamic_shared_bytes[];
    return (T*)dynamic_shared_bytes;
}

DEVICE u32 shared_address(const void* p) { return (u32)__cvta_generic_to_shared(p); }

// Tells the compiler that `p` is not in shared memory. It cannot know that of an address read from a table, and would make
// each load wait for the store to shared memory before it.
template <class T> DEVICE T* in_global(T* p) {
    __builtin_assume(__isGlobal(p));
    return p;
}

// Ends the launch with an error.
DEVICE void trap() { __trap(); }

// ---- Half precision

DEVICE float half_to_float(u16 h) {
    float x;
    asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(h));
    return x;
}

DEVICE u16 float_to_half(float x) {
    u16 h;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(h) : "f"(x));
    return h;
}

DEVICE u32 pack_halves(float low, float high) {
#if __CUDA_ARCH__ >= 800
    u32 pair;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
#else
    return float_to_half(low) | (u32)float_to_half(high) << 16;
#endif
}

// As pack_halves, but what is too large becomes ±65504 instead of infinite.
DEVICE u32 pack_halves_saturating(float low, float high) {
#if __CUDA_ARCH__ >= 800
    u32 pair;
    asm("cvt.rn.satfinite.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
#else
    return pack_halves(fminf(fmaxf(low, -65504.f), 65504.f), fminf(fmaxf(high, -65504.f), 65504.f));
#endif
}

#define HALF2_OP(name, op)                                  \
    DEVICE u32 name(u32 a, u32 b) {                         \
        u32 r;                                              \
        asm(op " %0, %1, %2;" : "=r"(r) : "r"(a), "r"(b)); \
        return r;                                           \
    }
HALF2_OP(half2_add, "add.rn.f16x2")
HALF2_OP(half2_sub, "sub.rn.f16x2")
HALF2_OP(half2_mul, "mul.rn.f16x2")
#undef HALF2_OP

DEVICE u32 half2_fma(u32 a, u32 b, u32 c) {
    u32 r;
    asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(r) : "r"(a), "r"(b), "r"(c));
    return r;
}

// ---- Bits and bytes

// c + the dot product of four signed bytes with four signed bytes.
DEVICE int dp4a(u32 a, u32 b, int c) {
    asm("dp4a.s32.s32 %0, %1, %2, %0;" : "+r"(c) : "r"(a), "r"(b));
    return c;
}

// The same, where the bytes of `a` are unsigned.
DEVICE int dp4a_unsigned(u32 a, u32 b, int c) {
    asm("dp4a.u32.s32 %0, %1, %2, %0;" : "+r"(c) : "r"(a), "r"(b));
    return c;
}

// Byte i of the result is the byte of high:low that nibble i of `selector` names. A nibble of 8 or more gives that
// byte's sign in all eight bits.
DEVICE u32 byte_perm(u32 low, u32 high, u32 selector) {
    u32 r;
    asm("prmt.b32 %0, %1, %2, %3;" : "=r"(r) : "r"(low), "r"(high), "r"(selector));
    return r;
}

// The low word of high:low >> (shift % 32).
DEVICE u32 funnel_shift_right(u32 low, u32 high, u32 shift) { return __funnelshift_r(low, high, shift); }

// ---- Approximate functions, good to about 22 bits

#define APPROXIMATE(name, op)                    \
    DEVICE float name(float x) {                 \
        asm(op ".approx.ftz.f32 %0, %0;" : "+f"(x)); \
        return x;                                \
    }
APPROXIMATE(fast_exp2, "ex2")
APPROXIMATE(fast_log2, "lg2")
APPROXIMATE(fast_rsqrt, "rsqrt")
APPROXIMATE(fast_reciprocal, "rcp")
// These two only within ±π.
APPROXIMATE(fast_sin, "sin")
APPROXIMATE(fast_cos, "cos")
#undef APPROXIMATE

// ---- Warps. All 32 lanes must make each of these calls together. T has four bytes.

template <class T> DEVICE T shuffle(T x, int lane) { return __shfl_sync(~0u, x, lane); }
template <class T> DEVICE T shuffle_xor(T x, int mask) { return __shfl_xor_sync(~0u, x, mask); }
template <class T> DEVICE T shuffle_up(T x, int by) { return __shfl_up_sync(~0u, x, by); }
template <class T> DEVICE T shuffle_down(T x, int by) { return __shfl_down_sync(~0u, x, by); }
DEVICE u32 ballot(bool vote) { return __ballot_sync(~0u, vote); }

#if HAS_REDUX
template <class T> DEVICE T redux_sum(T x) { return __reduce_add_sync(~0u, x); }
template <class T> DEVICE T redux_max(T x) { return __reduce_max_sync(~0u, x); }
template <class T> DEVICE T redux_min(T x) { return __reduce_min_sync(~0u, x); }
#endif

// ---- Matrix units. Below, g = lane / 4 and t = lane % 4.

// Loads 8×8 matrices of halves from shared memory. Lane 8i + r gives the address of row r of matrix i: 16 aligned
// bytes. m[i] receives columns 2t and 2t + 1 of row g; when transposed, rows 2t and 2t + 1 of column g. A constant
// given as `offset`, in bytes, is sure to become part of the instruction; added to `row` it may not.
#define LOAD_MATRICES(name, mode)                                                                                      \
    DEVICE void name(u32 (&m)[4], const void* row, u32 offset = 0) {                                                   \
        asm volatile("{ .reg .u32 at; add.u32 at, %4, %5;"                                                             \
                     "ldmatrix.sync.aligned.m8n8.x4" mode ".shared.b16 {%0, %1, %2, %3}, [at]; }"                      \
                     : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])                                                  \
                     : "r"(shared_address(row)), "r"(offset)                                                           \
                     : "memory");                                                                                      \
    }                                                                                                                  \
    DEVICE void name(u32 (&m)[2], const void* row) {                                                                   \
        asm volatile("ldmatrix.sync.aligned.m8n8.x2" mode ".shared.b16 {%0, %1}, [%2];"                                \
                     : "=r"(m[0]), "=r"(m[1])                                                                          \
                     : "r"(shared_address(row))                                                                        \
                     : "memory");                                                                                      \
    }
LOAD_MATRICES(ldmatrix, "")
LOAD_MATRICES(ldmatrix_transposed, ".trans")
#undef LOAD_MATRICES

// c (16×8) += a (16×8) · b (8×8), laid out as the first half of `mma`'s operands.
DEVICE void mma_k8(float (&c)[4], u32 a0, u32 a1, u32 b) {
    asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(a0), "r"(a1), "r"(b));
}

#if HAS_MMA_K16
DEVICE void mma_k16(float (&c)[4], const u32 (&a)[4], u32 b0, u32 b1) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}
#endif

// ---- Memory

#if HAS_ASYNC_COPY
// Starts a copy of 16 aligned bytes from global to shared memory. Unless `valid`, it reads nothing and writes zeros.
DEVICE void copy_async(void* to, const void* from, bool valid) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
                 :
                 : "r"(shared_address(to)), "l"(from), "r"(valid ? 16 : 0)
                 : "memory");
}

DEVICE void copy_async(void* to, const void* from) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared_address(to)), "l"(from) : "memory");
}

// Closes a group of this thread's copies.
DEVICE void copy_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits until at most PENDING of this thread's groups are under way. Other threads see the bytes after a barrier.
template <int PENDING = 0> DEVICE void copy_wait() {
    asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}
#endif

// Fetches the 128-byte line around `p`.
DEVICE void prefetch_l2(const void* p) { asm volatile("prefetch.global.L2 [%0];" ::"l"(p)); }
DEVICE void prefetch_l1(const void* p) { asm volatile("prefetch.global.L1 [%0];" ::"l"(p)); }

// Loads 16 bytes past every cache that could hold an older value: for what the host or another block has just written.
DEVICE float4 load_volatile(const float4* p) {
    float4 v;
    asm volatile("ld.volatile.global.v4.f32 {%0, %1, %2, %3}, [%4];"
                 : "=f"(v.x), "=f"(v.y), "=f"(v.z), "=f"(v.w)
                 : "l"(p)
                 : "memory");
    return v;
}

// Volatile accesses are relaxed at system scope: with the fences, they make flags in mapped memory.
template <class T> DEVICE T load_volatile(const T* p) { return *(const volatile T*)p; }
template <class T> DEVICE void store_volatile(T* p, T value) { *(volatile T*)p = value; }

// Orders this thread's accesses as the other blocks see them, or as the host does too.
DEVICE void fence_device() { asm volatile("fence.acq_rel.gpu;" ::: "memory"); }
DEVICE void fence_system() { asm volatile("fence.acq_rel.sys;" ::: "memory"); }

// Relaxed, in shared or device memory. Each returns the old value.
template <class T> DEVICE T atomic_add(T* p, T x) { return atomicAdd(p, x); }
template <class T> DEVICE T atomic_max(T* p, T x) { return atomicMax(p, x); }
template <class T> DEVICE T atomic_min(T* p, T x) { return atomicMin(p, x); }
template <class T> DEVICE T atomic_or(T* p, T x) { return atomicOr(p, x); }
template <class T> DEVICE T atomic_exchange(T* p, T x) { return atomicExch(p, x); }
template <class T> DEVICE T atomic_compare_exchange(T* p, T expected, T x) { return atomicCAS(p, expected, x); }

// ---- Time and order

// A clock that may tick as seldom as once a microsecond.
DEVICE u64 nanoseconds() {
    u64 t;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(t));
    return t;
}

DEVICE void sleep_nanoseconds(u32 n) { __nanosleep(n); }

#if HAS_DEPENDENT_LAUNCH
// Lets the next kernel start, if it was launched as dependent, once every block of this one has called this or ended.
DEVICE void dependent_release() { asm volatile("griddepcontrol.launch_dependents;"); }

// Waits until the kernel before has ended and its writes are visible. Plain loads, copies and prefetches stay on their
// side of it. A load through `__ldg` or a `const __restrict__` pointer may cross it either way, so such a load must not
// read what an earlier kernel of the chain writes, and it gains nothing by standing first.
DEVICE void dependent_wait() { asm volatile("griddepcontrol.wait;" ::: "memory"); }
#endif
