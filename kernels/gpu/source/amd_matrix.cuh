// `ldmatrix` and `mma` on RDNA, in the lane layouts that cuda.cuh and prelude.cuh give. Below, g = lane / 4, t = lane %
// 4.
//
// AMD's layouts are others, so operands are exchanged between lanes. The exchanges are pure functions, which the
// compiler does once for an operand that several products share.
#pragma once

template <int N> DEVICE void ldmatrix(u32 (&m)[N], const void* row, u32 offset = 0) {
    const u32 g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
    _Pragma("unroll") for (int i = 0; i < N; i++) {
        m[i] = load_shared<u32>(shuffle(shared_address(row), 8 * i + g) + 4 * t, offset);
    }
}

template <int N> DEVICE void ldmatrix_transposed(u32 (&m)[N], const void* row, u32 offset = 0) {
    const u32 g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
    _Pragma("unroll") for (int i = 0; i < N; i++) {
        const u32 first = shuffle(shared_address(row), 8 * i + 2 * t);
        const u32 second = shuffle(shared_address(row), 8 * i + 2 * t + 1);
        m[i] = load_shared<u16>(first + 2 * g, offset) | (u32)load_shared<u16>(second + 2 * g, offset) << 16;
    }
}

// Ends a product. Left free, the compiler starts many at once and spills their operands.
DEVICE void settle(float (&c)[4]) {
#ifdef __AMDGCN__
    asm volatile("" : "+v"(c[0]), "+v"(c[1]), "+v"(c[2]), "+v"(c[3]));
    __builtin_amdgcn_sched_barrier(0);
#endif
}

#if RDNA == 2

// No matrix units: a lane makes its own four sums, two products an instruction. In turn S it takes the columns of `a`
// that lane t ^ S holds.
template <int S> DEVICE void add_turn(float (&c)[4], const u32 (&a)[4], u32 b0, u32 b1) {
    const u32 t = threadIdx.x % 4;
    _Pragma("unroll") for (int i = 0; i < 4; i++) {
        const u32 e = i % 2, k = i / 2, column = shuffle(k ? b1 : b0, 4 * (2 * t + e) + (t ^ S));
        _Pragma("unroll") for (int half = 0; half < 2; half++) {
            const u32 row = S ? from_neighbour<S>(a[2 * k + half]) : a[2 * k + half];
            float& sum = c[2 * half + e];
            sum = __builtin_amdgcn_fdot2(BITS_AS(Halves2, row), BITS_AS(Halves2, column), sum, false);
        }
    }
}

DEVICE void mma_k16(float (&c)[4], const u32 (&a)[4], u32 b0, u32 b1) {
    add_turn<0>(c, a, b0, b1), add_turn<1>(c, a, b0, b1), add_turn<2>(c, a, b0, b1), add_turn<3>(c, a, b0, b1);
    settle(c);
}

#else

// Lanes l and l + 16 give WMMA row l of its left operand and column l of its right one: on RDNA 3 each of them all 16
// values, on RDNA 4 half of them. The order along k is free, as long as it is the same on both sides.
constexpr int WMMA_WORDS = RDNA == 3 ? 8 : 4;
typedef u32 WmmaWords __attribute__((vector_size(4 * WMMA_WORDS)));
typedef _Float16 WmmaOperand __attribute__((vector_size(4 * WMMA_WORDS)));
typedef float WmmaSums __attribute__((vector_size(32)));

// One 16×16×16 instruction, of which half is wasted. A lane gets column l of the result, in 8 registers that depend on
// its half h of the wave. Rows and columns are so placed that register r is row 4h + r % 4 + 8 (r / 4), and l is column
// 2t + g % 2. That leaves each sum in the lane that wants it, or four lanes from it.
DEVICE void mma_k16(float (&c)[4], const u32 (&a)[4], u32 b0, u32 b1) {
    const u32 lane = threadIdx.x % 32, l = lane % 16, first = RDNA == 3 ? 0 : lane / 16 * 2;
    // Where this lane's row of the left operand will come out.
    const u32 h = RDNA == 3 ? l % 2 : l / 8, r = RDNA == 3 ? l / 2 : l % 8;
    const u32 row = 4 * h + r % 4, column = 2 * (l % 4) + l / 4 % 2;
    WmmaWords left, right;
    _Pragma("unroll") for (int i = 0; i < WMMA_WORDS; i++) {
        const u32 t = first + i / 2, k = i % 2;
        const u32 upper = shuffle(a[2 * k], 4 * row + t), lower = shuffle(a[2 * k + 1], 4 * row + t);
        left[i] = r < 4 ? upper : lower;
        right[i] = shuffle(k ? b1 : b0, 4 * column + t);
    }
    const WmmaOperand x = BITS_AS(WmmaOperand, left), y = BITS_AS(WmmaOperand, right);
#if RDNA == 3
    const WmmaSums d = __builtin_amdgcn_wmma_f32_16x16x16_f16_w32(x, y, WmmaSums{});
#else
    const WmmaSums d = __builtin_amdgcn_wmma_f32_16x16x16_f16_w32_gfx12(x, y, WmmaSums{});
#endif
    _Pragma("unroll") for (int half = 0; half < 2; half++) {
        // This lane's column for the even and the odd g of its pair of quads, which swap what the other needs.
        const float even = l < 8 ? d[4 * half] : d[4 * half + 2], odd = l < 8 ? d[4 * half + 1] : d[4 * half + 3];
        c[2 * half] += from_neighbour<4, 0b1010>(odd, even);
        c[2 * half + 1] += from_neighbour<4, 0b0101>(even, odd);
    }
    settle(c);
}

#endif

DEVICE void mma_k8(float (&c)[4], u32 a0, u32 a1, u32 b) { mma_k16(c, {a0, a1, 0, 0}, b, 0); }
