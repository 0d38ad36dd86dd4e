// The built-in functions that amd.cuh uses, on the CPU: each is one RDNA instruction in a wave of 32. They follow the
// pseudocode of AMD's instruction set manuals, and WMMA the layouts of AMD's matrix instruction calculator. For each one's
// source, see docs/hardware.md.
#pragma once
#include "emulator/dialect.cuh"

// Shared memory is the launch's or the library's own. The highest bit tells which.
inline u32 shared_address(const void* p) {
    const u64 dynamic = (u64)p - (u64)dynamic_shared();
    return dynamic < emulator::self->block->run->shared_bytes ? dynamic : (u64)p - (u64)__bss_start | 1u << 31;
}
template <class T> T load_shared(u32 address, u32 offset) {
    return *(const T*)((address >> 31 ? (u8*)__bss_start : dynamic_shared()) + address % (1u << 31) + offset);
}

namespace emulator {

typedef _Float16 Pair __attribute__((vector_size(4)));
typedef _Float16 Eight __attribute__((vector_size(16)));
typedef _Float16 Sixteen __attribute__((vector_size(32)));
typedef float Sums __attribute__((vector_size(32)));

// x of lane `from`, or `absent` if that one has ended.
[[gnu::noinline]] UNCHECKED u32 read_lane(const char* instruction, u32 x, u32 from, u32 absent) {
    Warp& warp = *self->warp;
    warp.in[0][self->lane] = x, warp.in[1][self->lane] = from % 32, warp.in[2][self->lane] = absent;
    if (meet(instruction)) {
        for (int lane = 0; lane < 32; lane++) {
            const u32 source = warp.in[1][lane] % 32;
            warp.out[0][lane] = warp.present >> source & 1 ? warp.in[0][source] : warp.in[2][lane];
        }
    }
    return warp.out[0][self->lane];
}

// D = A · B + C. `place(k)` is a half of the wave and an element of its operand; `row(half, register)` is a row of D.
template <class Operand, class Place, class Row>
UNCHECKED Sums wmma(Operand a, Operand b, Sums c, Place place, Row row) {
    struct Registers {
        Operand a, b;
        Sums d;
    } own{a, b, c};
    self->warp->pointers[self->lane] = &own;
    if (self->warp->barrier.members != 32) fail("a warp lacks lanes for v_wmma");
    if (!meet("v_wmma")) return own.d;

    Registers** lanes = (Registers**)self->warp->pointers;
    float left[16][16], right[16][16];
    for (int i = 0; i < 16; i++) {
        if (sizeof(Operand) == 32 && __builtin_memcmp(lanes[i], lanes[i + 16], 64))
            fail("a wave's halves differ at v_wmma");
        for (int k = 0; k < 16; k++) {
            const auto [half, element] = place(k);
            left[i][k] = lanes[16 * half + i]->a[element], right[i][k] = lanes[16 * half + i]->b[element];
        }
    }
    for (int lane = 0; lane < 32; lane++) {
        for (int r = 0; r < 8; r++) {
            const Sums *x = (Sums*)left[row(lane / 16, r)], *y = (Sums*)right[lane % 16];
            Sums halves[4];
            __builtin_memcpy(halves, x, 64), __builtin_memcpy(halves + 2, y, 64);
            const Sums s = halves[0] * halves[2] + halves[1] * halves[3];
            lanes[lane]->d[r] += s[0] + s[1] + s[2] + s[3] + s[4] + s[5] + s[6] + s[7];
        }
    }
    return own.d;
}

} // namespace emulator

// ---- Arithmetic

inline emulator::Pair __builtin_elementwise_fma(emulator::Pair a, emulator::Pair b, emulator::Pair c) {
    auto at = [&](int i) { return (_Float16)((double)a[i] * (double)b[i] + (double)c[i]); };
    return emulator::Pair{at(0), at(1)};
}

inline int dot4(bool a_signed, u32 a, bool b_signed, u32 b, int c) {
    for (int bit = 0; bit < 32; bit += 8) {
        c += (a_signed ? (i8)(a >> bit) : (u8)(a >> bit)) * (b_signed ? (i8)(b >> bit) : (u8)(b >> bit));
    }
    return c;
}

#if RDNA == 2
inline int __builtin_amdgcn_sdot4(u32 a, u32 b, int c, bool) { return dot4(true, a, true, b, c); }
#else
inline int __builtin_amdgcn_sudot4(bool a_signed, u32 a, bool b_signed, u32 b, int c, bool) {
    return dot4(a_signed, a, b_signed, b, c);
}
#endif

inline float __builtin_amdgcn_fdot2(emulator::Pair a, emulator::Pair b, float c, bool) {
    return c + (float)a[0] * (float)b[0] + (float)a[1] * (float)b[1];
}

// Selectors 8 to 11 give the signs of bytes 1, 3, 5 and 7; 12 gives zeros, and more gives ones.
inline u32 __builtin_amdgcn_perm(u32 high, u32 low, u32 selectors) {
    const u64 all = (u64)high << 32 | low;
    u32 result = 0;
    for (int bit = 0; bit < 32; bit += 8) {
        const u8 s = selectors >> bit;
        result |= (u32)(u8)(s < 8 ? all >> 8 * s : s < 12 ? -(all >> 16 * (s - 8) + 15 & 1) : -(s > 12)) << bit;
    }
    return result;
}

inline u32 __builtin_amdgcn_alignbit(u32 high, u32 low, u32 shift) { return ((u64)high << 32 | low) >> shift % 32; }
inline float __builtin_amdgcn_exp2f(float x) { return x < -126.f ? 0.f : exp2f(x); }
inline float __builtin_amdgcn_logf(float x) { return log2f(x); }
inline float __builtin_amdgcn_rsqf(float x) { return rsqrtf(x); }
inline float __builtin_amdgcn_rcpf(float x) { return 1.f / x; }
inline float __builtin_amdgcn_sinf(float turns) { return sinf(turns * 6.283185307179586f); }
inline float __builtin_amdgcn_cosf(float turns) { return cosf(turns * 6.283185307179586f); }

// ---- Across lanes

inline void __builtin_amdgcn_wave_barrier() { __syncwarp(); }
// It reads a lane that has ended too, whose register may hold anything.
inline int __builtin_amdgcn_readlane(int x, int lane) { return emulator::read_lane("v_readlane", x, lane, ~0u); }
inline int __builtin_amdgcn_ds_bpermute(int byte, int x) { return emulator::read_lane("ds_bpermute", x, byte / 4, 0); }

// Only row_xmask. A row is 16 lanes, and a bank four of them.
inline int __builtin_amdgcn_update_dpp(int old, int x, int control, int rows, int banks, bool zeros) {
    const u32 lane = emulator::self->lane;
    if (control / 16 != 0x16) emulator::fail("a DPP control without a model");
    const int moved = emulator::read_lane("v_mov_dpp", x, lane ^ control % 16, zeros ? 0 : old);
    return rows >> lane / 16 & banks >> lane / 4 % 4 & 1 ? moved : old;
}

// Lane i of a row reads the lane of the other row that nibble i names.
inline u32 __builtin_amdgcn_permlanex16(u32 old, u32 x, u32 low, u32 high, bool reads_ended, bool zeros) {
    const u32 lane = emulator::self->lane, from = (~lane & 16) + (((u64)high << 32 | low) >> lane % 16 * 4 & 15);
    return emulator::read_lane("v_permlanex16", x, from, reads_ended ? ~0u : zeros ? 0 : old);
}

inline u32 __builtin_amdgcn_ballot_w32(bool vote) {
    emulator::Warp& warp = *emulator::self->warp;
    warp.in[0][emulator::self->lane] = vote;
    if (emulator::meet("ballot")) {
        u32 votes = 0;
        for (int lane = 0; lane < 32; lane++) votes |= (warp.in[0][lane] & warp.present >> lane & 1) << lane;
        for (u32& out : warp.out[0]) out = votes;
    }
    return warp.out[0][emulator::self->lane];
}

#if RDNA == 3
inline emulator::Sums
__builtin_amdgcn_wmma_f32_16x16x16_f16_w32(emulator::Sixteen a, emulator::Sixteen b, emulator::Sums c) {
    return emulator::wmma(a, b, c, [](int k) { return int2{0, k}; }, [](int half, int r) { return 2 * r + half; });
}
#elif RDNA == 4
inline emulator::Sums
__builtin_amdgcn_wmma_f32_16x16x16_f16_w32_gfx12(emulator::Eight a, emulator::Eight b, emulator::Sums c) {
    auto place = [](int k) { return int2{k / 4 % 2, k / 8 * 4 + k % 4}; };
    return emulator::wmma(a, b, c, place, [](int half, int r) { return 8 * half + r; });
}
#endif

// ---- Memory and time

enum { __HIP_MEMORY_SCOPE_AGENT, __HIP_MEMORY_SCOPE_SYSTEM };
inline void __builtin_amdgcn_fence(int, const char*) { __atomic_thread_fence(__ATOMIC_SEQ_CST); }
#define __hip_atomic_load(p, ...) (emulator::spin(), +*(const volatile T*)p)
#define __hip_atomic_store(p, x, ...) (*(volatile T*)p = x)
#define __hip_atomic_fetch_add(p, x, ...) emulator::update(p, [=](T old) { return old + x; })
#define __hip_atomic_fetch_max(p, x, ...) emulator::update(p, [=](T old) { return max(old, x); })
#define __hip_atomic_fetch_min(p, x, ...) emulator::update(p, [=](T old) { return min(old, x); })
#define __hip_atomic_fetch_or(p, x, ...) emulator::update(p, [=](T old) { return old | x; })
#define __hip_atomic_exchange(p, x, ...) emulator::update(p, [=](T) { return x; })
#define __hip_atomic_compare_exchange_strong(p, seen, x, ...) \
    (emulator::spin(), *seen = emulator::update(p, [&](T old) { return old == *seen ? x : old; }))

inline u64 __builtin_amdgcn_s_memrealtime() { return emulator::spin(), emulator::now() / 10; }
inline u64 __builtin_amdgcn_s_sendmsg_rtnl(int message) {
    if (message != 0x83) emulator::fail("a message without a model");
    return __builtin_amdgcn_s_memrealtime();
}
inline void __builtin_amdgcn_s_sleep(int) { emulator::spin(); }

#include "amd.cuh"
