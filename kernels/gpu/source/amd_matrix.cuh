// `ldmatrix`, `mma` and `mma_pair` on RDNA, in the lane layouts that cuda.cuh and prelude.cuh give. Below, g = lane / 4
// and t = lane % 4.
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
template <class Sums> DEVICE void settle(Sums& c) {
#ifdef __AMDGCN__
    if constexpr (sizeof(c) == 16) asm volatile("" : "+v"(c[0]), "+v"(c[1]), "+v"(c[2]), "+v"(c[3]));
    else asm volatile("" : "+v"(c));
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

// Lanes l and l + 16 give WMMA a line, which is a row of its left operand or a column of its right one: on RDNA 3 each of
// them all 16 values, on RDNA 4 half of them. They get column l of the result, in 8 registers that depend on their half
// h of the wave. Lines are so dealt that register r is row 4h + r % 4 + 8 (r / 4), and l is column 2t + g % 2 + 8 (l / 8).
constexpr int WMMA_WORDS = RDNA == 3 ? 8 : 4;
typedef u32 WmmaWords __attribute__((vector_size(4 * WMMA_WORDS)));
typedef u32 WmmaHalf __attribute__((vector_size(2 * WMMA_WORDS)));
typedef _Float16 WmmaOperand __attribute__((vector_size(4 * WMMA_WORDS)));
typedef float WmmaSums __attribute__((vector_size(32)));

// An operand of 16 × 16 values. The first half of a lane's words is from k < 8.
template <bool RIGHT> struct Square {
    WmmaWords words;

    static DEVICE u32 line() {
        const u32 l = threadIdx.x % 16, h = RDNA == 3 ? l % 2 : l / 8, r = RDNA == 3 ? l / 2 : l % 8;
        return RIGHT ? 2 * (l % 4) + l / 4 % 2 + l / 8 * 8 : 4 * h + r % 4 + r / 4 * 8;
    }
    // This lane's first word among the four of each eight values.
    static DEVICE u32 first() { return RDNA == 3 ? 0 : threadIdx.x % 32 / 16 * 2; }
    // Which of the four 8×8 matrices holds an eight of lines and an eight along k.
    static DEVICE u32 part(u32 lines, u32 k) { return RIGHT ? 2 * lines + k : lines + 2 * k; }

    Square() = default;
    DEVICE Square(const u32 (&m)[4]) {
        _Pragma("unroll") for (int i = 0; i < WMMA_WORDS; i++) {
            const u32 from = line() % 8 * 4 + first() + i % (WMMA_WORDS / 2), k = i / (WMMA_WORDS / 2);
            const u32 lower = m[part(0, k)], upper = m[part(1, k)], low = shuffle(lower, from), high = shuffle(upper, from);
            words[i] = line() < 8 ? low : high;
        }
    }
};

// Straight from shared memory, which takes no exchange but that of the addresses.
template <bool RIGHT> DEVICE void ldmatrix(Square<RIGHT>& m, const void* row, u32 offset = 0) {
    _Pragma("unroll") for (int k = 0; k < 2; k++) {
        const u32 address = shuffle(shared_address(row), 8 * m.part(m.line() / 8, k) + m.line() % 8);
        const WmmaHalf half = load_shared<WmmaHalf>(address + 4 * m.first(), offset);
        _Pragma("unroll") for (int i = 0; i < WMMA_WORDS / 2; i++) m.words[k * WMMA_WORDS / 2 + i] = half[i];
    }
}

DEVICE WmmaSums wmma(const Square<false>& a, const Square<true>& b, WmmaSums c) {
    const WmmaOperand x = BITS_AS(WmmaOperand, a.words), y = BITS_AS(WmmaOperand, b.words);
#if RDNA == 3
    return __builtin_amdgcn_wmma_f32_16x16x16_f16_w32(x, y, c);
#else
    return __builtin_amdgcn_wmma_f32_16x16x16_f16_w32_gfx12(x, y, c);
#endif
}

// Half of the instruction is wasted. Each sum comes out in the lane that wants it, or four lanes from it.
DEVICE void mma_k16(float (&c)[4], const u32 (&a)[4], u32 b0, u32 b1) {
    const u32 b[4] = {b0, b1, b0, b1};
    const WmmaSums d = wmma(a, b, WmmaSums{});
    _Pragma("unroll") for (int half = 0; half < 2; half++) {
        // This lane's column for the even and the odd g of its pair of quads, which swap what the other needs. Chosen
        // as elements of `d`, they would become an index at run time, which takes seven instructions.
        const float d0 = d[4 * half], d1 = d[4 * half + 1], d2 = d[4 * half + 2], d3 = d[4 * half + 3];
        const float even = threadIdx.x % 16 < 8 ? d0 : d2, odd = threadIdx.x % 16 < 8 ? d1 : d3;
        c[2 * half] += from_neighbour<4, 0b1010>(odd, even);
        c[2 * half + 1] += from_neighbour<4, 0b0101>(even, odd);
    }
    settle(c);
}

// A pair is one whole instruction, and its sums stay as they come out.
#define HAS_MMA_PAIR 1

DEVICE void mma_pair(float (&c)[4], float (&d)[4], const Square<false>& a, const Square<true>& b) {
    WmmaSums sums = wmma(a, b, WmmaSums{c[0], c[1], d[0], d[1], c[2], c[3], d[2], d[3]});
    settle(sums);
    _Pragma("unroll") for (int i = 0; i < 4; i++) c[i] = sums[i / 2 * 4 + i % 2], d[i] = sums[i / 2 * 4 + 2 + i % 2];
}

// Of each four registers, register r of quad q changes places with register q of quad r.
DEVICE void rearrange_pair(float (&c)[4], float (&d)[4]) {
    _Pragma("unroll") for (int i = 0; i < 4; i += 2) {
        const float c0 = from_neighbour<4, 0b1010>(c[i + 1], c[i]), c1 = from_neighbour<4, 0b0101>(c[i], c[i + 1]);
        const float d0 = from_neighbour<4, 0b1010>(d[i + 1], d[i]), d1 = from_neighbour<4, 0b0101>(d[i], d[i + 1]);
        c[i] = from_neighbour<8, 0b1100>(d0, c0), c[i + 1] = from_neighbour<8, 0b1100>(d1, c1);
        d[i] = from_neighbour<8, 0b0011>(c0, d0), d[i + 1] = from_neighbour<8, 0b0011>(c1, d1);
    }
}

#endif

DEVICE void mma_k8(float (&c)[4], u32 a0, u32 a1, u32 b) { mma_k16(c, {a0, a1, 0, 0}, b, 0); }
