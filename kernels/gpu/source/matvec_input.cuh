// The input of a product for a few tokens: rows of K values in shared or device memory, in the form that format F
// multiplies with.
//
// A lane multiplies one `Unit` of a row at a time: `read` fetches a token's values for it, `decode` the weights.
#pragma once
#include "formats.cuh"
#include "row.cuh"

template <class F, int K, bool = F::IS_FLOAT> struct Form;

template <class F, int K> struct Input : Form<F, K> {
    DEVICE Input from(u32 token) const { return {this->base + token * this->BYTES}; }

    // Brings the first `tokens` rows to shared memory, by the whole block.
    template <u32 THREADS> DEVICE Input copied(u8* to, u32 tokens) const {
        NO_UNROLL for (u32 at = 16 * threadIdx.x; at < tokens * this->BYTES; at += 16 * THREADS) {
            copy_async(to + at, this->base + at);
        }
        copy_commit();
        copy_wait();
        __syncthreads();
        return {to};
    }

    // Asks for a row in device memory, by one warp.
    DEVICE void warm(u32 token) const {
        NO_UNROLL for (u32 at = lane_index() * 128; at < this->BYTES + 112; at += WARP * 128) {
            prefetch_l1(from(token).base + min(at, this->BYTES - 1));
        }
    }
};

template <class Tile> using InputOf = Input<typename Tile::Format, Tile::K>;

struct FloatUnit {
    Floats<4> x[2];
};

// Floats stay floats. A unit is 8 values, whose halves lie apart so that neighbouring lanes read neighbouring 16 bytes.
template <class F, int K> struct Form<F, K, true> {
    static constexpr u32 UNIT = 8, UNITS = K / 8, BYTES = K * 4;
    using Unit = FloatUnit;
    u8* base;

    DEVICE void put(u32 token, u32 column, Floats<4> v, bool valid) const {
        if (valid) ((Floats<4>*)base)[(token * 2 + column / 4 % 2) * UNITS + column / 8] = v;
    }

    DEVICE Unit read(u32 token, u32 unit) const {
        const float* x = (const float*)base + 4 * (token * 2 * UNITS + unit);
        return {{load_floats<4>(x), load_floats<4>(x + 4 * UNITS)}};
    }

    static DEVICE Eight decode(const u8* row, u32 unit, u32) { return F::decode(row, unit); }

    static DEVICE float dot(const Eight& w, const Unit& x, u32, float sum) {
        UNROLL for (int i = 0; i < 8; i++) sum = fmaf(w.x[i], x.x[i / 4][i % 4], sum);
        return sum;
    }
};

// The same without memory: a lane computes its values when it needs them, for the tokens from `first` on.
template <class Row> struct Unstaged {
    const Row& x;
    u32 first;

    DEVICE FloatUnit read(u32 token, u32 unit) const {
        return {{four(x, first + token, 8 * unit), four(x, first + token, 8 * unit + 4)}};
    }
};

// Each group of 32 values is rounded to int8 with a scale of its own. A unit is two neighbouring groups, which in most
// formats share their loads and much of their decoding; its quarters lie apart, as above.
template <class F, int K> struct Form<F, K, false> {
    static constexpr u32 UNIT = 64, UNITS = (K + 63) / 64, BYTES = (UNITS * 88 + 15) / 16 * 16;
    struct Unit {
        uint4 q[4];
        Floats<4> sums; // Of each quarter, or in the first of each two of its whole group.
        Floats<2> scales;
    };
    struct Pair {
        Group groups[2];
    };
    u8* base;

    DEVICE float* sums(u32 token) const { return (float*)(base + token * BYTES + UNITS * 64); }
    DEVICE float* scales(u32 token) const { return (float*)(base + token * BYTES + UNITS * 80); }
    static DEVICE bool is_whole(u32 place) { return K % 64 == 0 || place + 1 < UNITS; }

    // By whole warps, with eight neighbouring lanes on each group.
    DEVICE void put(u32 token, u32 column, Floats<4> v, bool valid) const {
        // Compared as integers, a NaN wins and so reaches the result.
        u32 largest = 0;
        UNROLL for (int i = 0; i < 4; i++) largest = max(largest, __float_as_uint(v[i]) & 0x7fffffff);
        const float scale = __uint_as_float(warp_max<8>(largest)) * (1.f / 127);
        const u32 packed = to_bytes(v, scale > 1e-30f ? fast_reciprocal(scale) : 0.f);
        float sum = 0.f;
        if constexpr (F::HAS_MIN) sum = scale * warp_sum<F::HAS_HALVES ? 4 : 8>(dp4a(packed, 0x01010101, 0));
        if (!valid) return;
        ((u32*)(base + token * BYTES))[(column / 16 % 4 * UNITS + column / 64) * 4 + column / 4 % 4] = packed;
        // The lanes that share one of these all write the same value.
        if constexpr (F::HAS_MIN) sums(token)[column / 16] = sum;
        scales(token)[column / 32] = scale;
    }

    DEVICE Unit read(u32 token, u32 unit) const {
        Unit x;
        UNROLL for (int i = 0; i < 4; i++) x.q[i] = ((const uint4*)(base + token * BYTES))[i * UNITS + unit];
        if constexpr (F::HAS_MIN) x.sums = load_floats<4>(sums(token) + 4 * unit);
        x.scales = load_floats<2>(scales(token) + 2 * unit);
        return x;
    }

    // `unit` counts from `row`, and `place` from the row's start.
    static DEVICE Pair decode(const u8* row, u32 unit, u32 place) {
        // With the block found here, the compiler sees what the two groups share.
        constexpr u32 SPAN = F::VALUES > 64 ? F::VALUES / 64 : 1;
        const u8* blocks = row + unit / SPAN * F::bytes(64 * SPAN);
        return {{F::decode(blocks, unit % SPAN * 2), F::decode(blocks, unit % SPAN * 2 + is_whole(place))}};
    }

    static DEVICE float dot(const Pair& pair, const Unit& x, u32 place, float sum) {
        UNROLL for (int g = 0; g < 2; g++) {
            if (g == 1 && !is_whole(place)) break;
            const Group& w = pair.groups[g];
            int dots[2];
            UNROLL for (int half = 0; half < 2; half++) {
                const uint4 v = x.q[2 * g + half];
                const int *q = w.q + 4 * half, start = half && !F::HAS_HALVES ? dots[0] : 0;
                dots[half] = dp4a(q[3], v.w, dp4a(q[2], v.z, dp4a(q[1], v.y, dp4a(q[0], v.x, start))));
            }
            const float both = F::HAS_HALVES ? fmaf(w.scale[0], dots[0], w.scale[1] * dots[1]) : w.scale[0] * dots[1];
            sum = fmaf(both, x.scales[g], sum);
            if constexpr (F::HAS_MIN) sum = fmaf(-w.min[0], x.sums[2 * g], sum);
            if constexpr (F::HAS_MIN && F::HAS_HALVES) sum = fmaf(-w.min[1], x.sums[2 * g + 1], sum);
        }
        return sum;
    }
};

// Fills `inputs` with values(token, column) for `tokens` rows of K, by a block of THREADS. All of a thread's loads for up
// to MOST rows are issued before it waits for the first.
template <u32 K, u32 THREADS, u32 MOST, class Values, class... In> DEVICE void fill(u32 tokens, Values values, In... inputs) {
    constexpr u32 FOURS = K / 4, ROUNDS = ceil_div(MOST * FOURS, THREADS), BATCH = ROUNDS < 4 ? ROUNDS : 4;
    const u32 all = tokens * FOURS, warp_first = uniform_warp_index() * WARP;
    NO_UNROLL for (u32 base = 0; base < (BATCH == ROUNDS ? 1 : all); base += BATCH * THREADS) {
        Floats<4> v[BATCH];
        UNROLL for (u32 i = 0; i < BATCH; i++) {
            const u32 item = FOURS % WARP ? min(base + i * THREADS + threadIdx.x, all - 1) : base + i * THREADS + threadIdx.x;
            if (base + i * THREADS + warp_first < all) v[i] = values(MOST == 1 ? 0 : item / FOURS, item % FOURS * 4);
        }
        UNROLL for (u32 i = 0; i < BATCH; i++) {
            const u32 item = base + i * THREADS + threadIdx.x;
            if (base + i * THREADS + warp_first >= all) break;
            (inputs.put(MOST == 1 ? 0 : item / FOURS, item % FOURS * 4, v[i], FOURS % WARP == 0 || item < all), ...);
        }
    }
    __syncthreads();
}

// A block's whole work, where it computes a token's row once for all blocks of later kernels. It is the first row of `inputs`.
template <u32 THREADS, class Row, class... In> DEVICE void prepare_input(Row x, u32 token, In... inputs) {
    dependent_release();
    x.prefetch();
    dependent_wait();
    x.warm(token, threadIdx.x * 32);
    x.template prepare<THREADS>(dynamic_shared<float>(), token, 1);
    fill<Row::WIDTH, THREADS, 1>(1, [&](u32, u32 column) { return four(x, token, column); }, inputs...);
}
