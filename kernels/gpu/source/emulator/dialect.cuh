// What CUDA and HIP compilers have built in, and what every vendor's header starts with, as plain C++.
#pragma once
#include "emulator/fibers.cuh"

#define __device__
#define __host__
#define __forceinline__ inline
#define __noinline__
#define __shared__ static
#define __constant__ const
#define __grid_constant__
#define __align__(n) __attribute__((aligned(n)))

#define KERNEL(...)                                 \
    constexpr int launch_bounds[] = {__VA_ARGS__}; \
    void
#define DEVICE inline

template <class T = u8> T* dynamic_shared() { return (T*)emulator::self->block->run->shared; }
template <class T> T* in_global(T* p) { return p; }
inline void trap() { emulator::fail("trap"); }

#define threadIdx (emulator::self->index)
#define blockIdx (emulator::self->block->index)
#define blockDim (emulator::self->block->size)
#define gridDim (emulator::self->block->grid)

inline void __syncthreads() { emulator::arrive(emulator::self->block->barrier); }
inline void __syncwarp() { emulator::meet("__syncwarp"); }

#define VECTORS(name, T)                                                        \
    struct alignas(8) name##2 { T x, y; };                                      \
    struct alignas(16) name##4 { T x, y, z, w; };                               \
    inline name##2 make_##name##2(T x, T y) { return {x, y}; }                  \
    inline name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }
VECTORS(float, float)
VECTORS(int, int)
VECTORS(uint, u32)
#undef VECTORS

extern "C" {
float expf(float), exp2f(float), expm1f(float), logf(float), log2f(float), log1pf(float), powf(float, float);
float sinf(float), cosf(float), tanhf(float), erff(float), sqrtf(float), fabsf(float), copysignf(float, float);
float floorf(float), ceilf(float), rintf(float), roundf(float), truncf(float), fmaf(float, float, float);
void sincosf(float, float*, float*);
double rint(double), floor(double), fma(double, double, double);
int abs(int), printf(const char*, ...);
}
inline float rsqrtf(float x) { return 1.f / sqrtf(x); }
inline float __fdividef(float a, float b) { return a / b; }
inline int __float2int_rn(float x) { return x == x ? (int)rintf(x) : 0; }

// As on a card, a NaN loses to a number.
template <class A, class B> constexpr auto min(A a, B b) { return b < a || a != a ? b : a; }
template <class A, class B> constexpr auto max(A a, B b) { return a < b || a != a ? b : a; }
#define fminf min<float, float>
#define fmaxf max<float, float>

inline u32 __float_as_uint(float x) { return __builtin_bit_cast(u32, x); }
inline int __float_as_int(float x) { return __builtin_bit_cast(int, x); }
inline float __uint_as_float(u32 x) { return __builtin_bit_cast(float, x); }
inline float __int_as_float(int x) { return __builtin_bit_cast(float, x); }
inline int __popc(u32 x) { return __builtin_popcount(x); }
inline int __ffs(int x) { return __builtin_ffs(x); }
inline int __clz(int x) { return x ? __builtin_clz(x) : 32; }
inline u32 __umulhi(u32 a, u32 b) { return (u64)a * b >> 32; }
template <class T> T __ldg(const T* p) { return *p; }
