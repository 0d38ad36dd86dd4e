// What every kernel can use. The compiler puts three things before this file: the capabilities as macros
// (HAS_ASYNC_COPY, HAS_MMA_K16, HAS_REDUX, HAS_DEPENDENT_LAUNCH, and SHARED_LIMIT in bytes a block), types.cuh, and the
// vendor's primitives, which cuda.cuh documents. Here a missing capability gets its stand-in, so kernels seldom need to
// ask.
#pragma once

#define UNROLL _Pragma("unroll")
#define NO_UNROLL _Pragma("unroll 1")
#define INFINITE __uint_as_float(0x7f800000u)

constexpr int WARP = 32;
constexpr float LOG2_E = 1.4426950408889634f;

DEVICE int lane_index() { return threadIdx.x % WARP; }
DEVICE int warp_index() { return threadIdx.x / WARP; }
DEVICE constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }

DEVICE float2 unpack_halves(u32 pair) { return {half_to_float((u16)pair), half_to_float((u16)(pair >> 16))}; }
DEVICE u16 float_to_half_saturating(float x) { return (u16)pack_halves_saturating(x, 0.f); }
DEVICE float bf16_to_float(u16 h) { return __uint_as_float((u32)h << 16); }
DEVICE float2 unpack_bf16(u32 pair) { return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000u)}; }

DEVICE float fast_exp(float x) { return fast_exp2(x * LOG2_E); }
DEVICE float fast_log(float x) { return fast_log2(x) * (1.f / LOG2_E); }

// Good to 1e-6 for angles up to millions: 2π is taken off in two pieces, each by an exact product.
DEVICE void fast_sincos(float angle, float& sine, float& cosine) {
    float turns = rintf(angle * 0.15915494309189535f);
    float rest = fmaf(turns, 1.7484555e-7f, fmaf(turns, -6.2831854820251465f, angle));
    sine = fast_sin(rest);
    cosine = fast_cos(rest);
}

// Reductions over each aligned run of LANES lanes. Every lane gets the result.
#define WARP_REDUCTION(name, combined)                              \
    template <int LANES = WARP, class T> DEVICE T name(T x) {       \
        UNROLL for (int mask = LANES / 2; mask > 0; mask /= 2) {    \
            T y = shuffle_xor(x, mask);                             \
            x = combined;                                           \
        }                                                           \
        return x;                                                   \
    }
WARP_REDUCTION(warp_sum, x + y)
WARP_REDUCTION(warp_max, max(x, y))
WARP_REDUCTION(warp_min, min(x, y))
#undef WARP_REDUCTION

// The sum of x over this lane and all before it.
template <class T> DEVICE T warp_prefix_sum(T x) {
    UNROLL for (int by = 1; by < WARP; by *= 2) {
        T before = shuffle_up(x, by);
        if (lane_index() >= by) x += before;
    }
    return x;
}

#if HAS_REDUX
DEVICE int warp_sum(int x) { return redux_sum(x); }
DEVICE int warp_max(int x) { return redux_max(x); }
DEVICE int warp_min(int x) { return redux_min(x); }
DEVICE u32 warp_sum(u32 x) { return redux_sum(x); }
DEVICE u32 warp_max(u32 x) { return redux_max(x); }
DEVICE u32 warp_min(u32 x) { return redux_min(x); }
#endif

// c (16×8, f32) += a (16×16, f16) · b (16×8, f16), by one warp. With g = lane / 4 and t = lane % 4, a lane holds:
//   a[0]: row g, columns 2t and 2t + 1      a[2]: the same 8 columns on      b0: column g, rows 2t and 2t + 1
//   a[1]: row g + 8, the same columns       a[3]: the same 8 columns on      b1: the same 8 rows on
//   c[0], c[1]: row g, columns 2t and 2t + 1      c[2], c[3]: row g + 8
DEVICE void mma(float (&c)[4], const u32 (&a)[4], u32 b0, u32 b1) {
#if HAS_MMA_K16
    mma_k16(c, a, b0, b1);
#else
    mma_k8(c, a[0], a[1], b0);
    mma_k8(c, a[2], a[3], b1);
#endif
}

#if !HAS_MMA_PAIR
// An operand of `mma_pair`: four registers, or what `ldmatrix` loads into it. The right one is b0 and b1 for c, then for d.
template <bool RIGHT> using Square = u32[4];

// Two products with one left operand. Their sums lie in an order of the vendor's, which `rearrange_pair` turns into that
// of `mma`, or back. Where HAS_MMA_PAIR is set, it is several times as fast as two of `mma`.
DEVICE void mma_pair(float (&c)[4], float (&d)[4], const Square<false>& a, const Square<true>& b) {
    mma(c, a, b[0], b[1]), mma(d, a, b[2], b[3]);
}
DEVICE void rearrange_pair(float (&)[4], float (&)[4]) {}
#define HAS_MMA_PAIR 0
#endif

#if HAS_ASYNC_COPY
// For each multiple `at` of STEP below END, `each(at, copy)` may call `copy` once, as it would `copy_async`.
template <int END, int STEP, class Each> DEVICE void copy_each(Each each) {
    UNROLL for (int at = 0; at < END; at += STEP) each(at, [](auto... arguments) { copy_async(arguments...); });
}
#else
// It has no branch, since on RDNA that would make each of a thread's loads wait for the one before.
DEVICE uint4 load_or_zeros(const void* from, bool valid) {
    alignas(16) static const u32 ZEROS[4] = {};
    return *in_global((const uint4*)(valid ? from : ZEROS));
}

DEVICE void copy_async(void* to, const void* from, bool valid = true) { *(uint4*)to = load_or_zeros(from, valid); }
DEVICE void copy_commit() {}
template <int PENDING = 0> DEVICE void copy_wait() {}

// A batch's loads are all under way before its first store waits.
template <int END, int STEP, class Each> DEVICE void copy_each(Each each) {
    constexpr int N = ceil_div(END, STEP), BATCH = N < 8 ? N : 8;
    UNROLL for (int first = 0; first < N; first += BATCH) {
        uint4 held[BATCH] = {};
        UNROLL for (int i = 0; i < BATCH && first + i < N; i++) {
            const auto load = [&](void*, const void* from, bool valid = true) { held[i] = load_or_zeros(from, valid); };
            each((first + i) * STEP, load);
        }
        asm volatile("" ::: "memory");
        UNROLL for (int i = 0; i < BATCH && first + i < N; i++) {
            each((first + i) * STEP, [&](void* to, const void*, bool = true) { *(uint4*)to = held[i]; });
        }
    }
}
#endif

#if !HAS_DEPENDENT_LAUNCH
DEVICE void dependent_release() {}
DEVICE void dependent_wait() {}
#endif
