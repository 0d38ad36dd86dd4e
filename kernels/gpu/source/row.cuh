// The pieces that generated expressions on a token's row are made of.
//
// A generated `Row` has the constants WIDTH, N (the columns that it computes at once: 4, or 1 where shapes are odd) and
// NORMS (the floats of shared memory that it needs for each token), and three calls:
//   prefetch()                   asks for its constants; allowed before `dependent_wait`
//   warm(token, column)          asks for a line of each of its buffers, ahead of their use
//   prepare<THREADS>(inverse, first, n)   by the whole block: finds the norms of the n tokens from `first` on
//   (token, column)              N values
// A generated `End` has N, prefetch(), warm(token, column), and (token, column, result), which finishes a step's result and stores it.
#pragma once
#include "floats.cuh"
#include "functions.cuh"
#include "ring.cuh"

template <int N, class F> DEVICE Floats<N> map(Floats<N> v, F f) {
    UNROLL for (int i = 0; i < N; i++) v[i] = f(v[i], i);
    return v;
}

template <int N> DEVICE Floats<N> operator+(Floats<N> a, Floats<N> b) { return map(a, [&](float x, int i) { return x + b[i]; }); }
template <int N> DEVICE Floats<N> operator*(Floats<N> a, Floats<N> b) { return map(a, [&](float x, int i) { return x * b[i]; }); }
template <int N> DEVICE Floats<N> operator+(Floats<N> a, float b) { return map(a, [&](float x, int) { return x + b; }); }
template <int N> DEVICE Floats<N> operator*(Floats<N> a, float b) { return map(a, [&](float x, int) { return x * b; }); }

template <Function F, int N> DEVICE Floats<N> apply(Floats<N> v) {
    return map(v, [](float x, int) { return apply<F>(x); });
}

template <int N> DEVICE Floats<N> load(u64 address, i64 index) { return load_floats<N>((const float*)address + index); }

// For what no running kernel writes. The compiler may move such a load above stores and above `dependent_wait`.
template <int N> DEVICE Floats<N> load_settled(u64 address, i64 index) {
    if constexpr (N == 4) {
        const float4 v = __ldg((const float4*)((const float*)address + index));
        return {{v.x, v.y, v.z, v.w}};
    } else {
        return map(Floats<N>{}, [&](float, int i) { return __ldg((const float*)address + index + i); });
    }
}

DEVICE void prefetch_floats(u64 address, int count) {
    if (threadIdx.x * 32 < count) prefetch_l2((const float*)address + threadIdx.x * 32);
}

DEVICE void warm(u64 address, i64 index) { prefetch_l1((const float*)address + index); }

// The warp's index, in a way that tells the compiler that all lanes have the same.
DEVICE u32 uniform_warp_index() { return shuffle(threadIdx.x / WARP, 0); }

// Four columns of a row, from a multiple of 4 on.
template <class Row> DEVICE Floats<4> four(const Row& row, int token, int column) {
    if constexpr (Row::N == 4) return row(token, column);
    else return map(Floats<4>{}, [&](float, int i) { return row(token, column + i)[0]; });
}

template <int N> DEVICE float total(Floats<N> v) {
    UNROLL for (int i = 1; i < N; i++) v[0] += v[i];
    return v[0];
}

// Four values times `factor`, rounded to a signed byte each. Adding 1.5 · 2²³ leaves that in the low byte.
DEVICE u32 to_bytes(Floats<4> v, float factor) {
    u32 rounded[4];
    UNROLL for (int i = 0; i < 4; i++) rounded[i] = __float_as_uint(fmaf(v[i], factor, 12582912.f));
    return byte_perm(byte_perm(rounded[0], rounded[1], 0x40), byte_perm(rounded[2], rounded[3], 0x40), 0x5410);
}

// The most tokens whose norms a block finds together.
constexpr int MOST_TOKENS = 4;

// The norm of a long row: all warps take part, so that each waits for memory once.
template <int THREADS, int SIZE, int N, int STRIDE, class Values>
DEVICE void find_long_norms(float* inverse, int tokens, float epsilon, Values values) {
    __shared__ float sums[MOST_TOKENS][THREADS / WARP];
    Floats<N> squares[MOST_TOKENS] = {};
    UNROLL for (int token = 0; token < MOST_TOKENS; token++) {
        _Pragma("unroll 4") for (u32 base = 0; token < tokens && base < SIZE; base += THREADS * N) {
            if (SIZE % (THREADS * N) && base + threadIdx.x * N >= SIZE) break;
            const Floats<N> v = values(token, base + threadIdx.x * N);
            squares[token] = squares[token] + v * v;
        }
    }
    UNROLL for (int token = 0; token < MOST_TOKENS; token++) {
        if (token < tokens) sums[token][warp_index()] = warp_sum(total(squares[token]));
    }
    __syncthreads();
    if (threadIdx.x < tokens) {
        float sum = 0.f;
        UNROLL for (int warp = 0; warp < THREADS / WARP; warp++) sum += sums[threadIdx.x][warp];
        inverse[threadIdx.x * STRIDE] = fast_rsqrt(sum * (1.f / SIZE) + epsilon);
    }
    __syncthreads();
}

// Writes 1 / √(mean square + epsilon) of each run of SIZE columns to inverse[token · STRIDE + run]. A run gets as few
// lanes as keep each lane's loads in flight together, so that the runs of all tokens are done at once.
template <int THREADS, int WIDTH, int SIZE, int N, int STRIDE, class Values>
DEVICE void find_norms(float* inverse, int tokens, float epsilon, Values values) {
    if constexpr (WIDTH == SIZE && SIZE > 256) return find_long_norms<THREADS, SIZE, N, STRIDE>(inverse, tokens, epsilon, values);
    constexpr u32 RUNS = WIDTH / SIZE, LANES = SIZE >= 128 * N ? 32 : SIZE >= 64 * N ? 16 : 8;
    NO_UNROLL for (u32 base = uniform_warp_index() * (WARP / LANES); base < tokens * RUNS; base += THREADS / LANES) {
        const u32 item = min(base + lane_index() / LANES, tokens * RUNS - 1), token = item / RUNS, run = item % RUNS;
        Floats<N> squares{};
        _Pragma("unroll 8") for (int i = 0; i < ceil_div(SIZE, LANES * N); i++) {
            const int column = (i * LANES + lane_index() % LANES) * N;
            if (SIZE % (LANES * N) && column >= SIZE) break;
            Floats<N> v = values(token, run * SIZE + column);
            squares = squares + v * v;
        }
        const float sum = warp_sum<LANES>(total(squares));
        if (lane_index() % LANES == 0) inverse[token * STRIDE + run] = fast_rsqrt(sum * (1.f / SIZE) + epsilon);
    }
    __syncthreads();
}

// Turns the first PAIRS pairs of each head. A pair is columns i and i + PAIRS where HALVES, else 2i and 2i + 1.
template <int N, int HEAD, int PAIRS, bool HALVES, class Values>
DEVICE Floats<N> rope(int column, int position, u64 frequencies, float amplitude, Values values) {
    const int index = column % HEAD;
    const Floats<N> own = values(column);
    if (index >= 2 * PAIRS) return own;
    Floats<N> other;
    if constexpr (HALVES) other = values(index < PAIRS ? column + PAIRS : column - PAIRS);
    else if constexpr (N == 1) other = values(index % 2 ? column - 1 : column + 1);
    else other = map(own, [&](float, int i) { return own[i ^ 1]; });
    return map(own, [&](float x, int i) {
        const bool second = HALVES ? index >= PAIRS : (index + i) % 2;
        float sine, cosine;
        fast_sincos(position * ((const float*)frequencies)[HALVES ? index % PAIRS + i : (index + i) / 2], sine, cosine);
        return amplitude * (x * cosine + other[i] * (second ? sine : -sine));
    });
}

// Threads in a block that computes one token's row.
constexpr int ROW_THREADS = 256;

// Calls store(column, values) for all of one token's row, by the whole block.
template <class Row, class Store> DEVICE void each_of_row(Row& row, int token, float* inverse, Store store) {
    row.template prepare<ROW_THREADS>(inverse, token, 1);
    _Pragma("unroll 4") for (int column = threadIdx.x * Row::N; column < Row::WIDTH; column += ROW_THREADS * Row::N) {
        store(column, row(token, column));
    }
}

// Stores N values as f32 or f16.
template <int N> DEVICE void put(float* to, Floats<N> v) { store_floats(to, v); }
DEVICE void put(u16* to, Floats<1> v) { *to = float_to_half_saturating(v[0]); }
DEVICE void put(u16* to, Floats<4> v) {
    *(uint2*)to = {pack_halves_saturating(v[0], v[1]), pack_halves_saturating(v[2], v[3])};
}

// The start of a kernel that computes `row` for token blockIdx.x. Returns shared memory for its norms.
template <class Row> DEVICE float* begin_row(const Row& row) {
    __shared__ float inverse[Row::NORMS + 1];
    dependent_release();
    if (gridDim.x <= 8) row.prefetch();
    dependent_wait();
    return inverse;
}

// Stores a row for each block, as f32 or f16.
template <class T, class Row> DEVICE void store_rows(Row row, T* out) {
    out += (i64)blockIdx.x * Row::WIDTH;
    each_of_row(row, blockIdx.x, begin_row(row), [&](int column, auto v) { put(out + column, v); });
}

// Stores a row for each block among its sequence's: as f16 [head][SPAN][SIZE], from head FIRST of the span on.
template <int SIZE, int FIRST, class Row, class Kept> DEVICE void append_rows(Row row, const Part* parts, const Token* tokens, Kept kept) {
    const Token token = tokens[blockIdx.x];
    u16* out = (u16*)kept.span(parts[token.part], token.position) + (FIRST * Kept::SPAN + token.position % Kept::SPAN) * SIZE;
    each_of_row(row, blockIdx.x, begin_row(row), [&](int column, auto v) {
        put(out + column / SIZE * (Kept::SPAN * SIZE) + column % SIZE, v);
    });
}

// Copies a row of N words for each block.
template <int N> DEVICE void copy_words(u64 to, u64 from) {
    if (threadIdx.x < N) ((u32*)to)[blockIdx.x * N + threadIdx.x] = ((const u32*)from)[blockIdx.x * N + threadIdx.x];
}

// For the token of each block, sums its experts' rows by their factors and adds the CPU's share, if any. A pair whose
// factor is zero was not computed here, and its row is not read.
template <int WIDTH, int USED, class End>
DEVICE void sum_pairs(u64 pairs, const float* factors, u64 from_cpu, End end) {
    const i64 token = blockIdx.x;
    // They may lie in mapped memory, where each read is a round trip.
    __shared__ float factor[USED];
    if (threadIdx.x < USED) factor[threadIdx.x] = factors[token * USED + threadIdx.x];
    __syncthreads();
    for (int column = threadIdx.x * End::N; column < WIDTH; column += blockDim.x * End::N) {
        Floats<End::N> sum{};
        if (from_cpu) sum = load<End::N>(from_cpu, token * WIDTH + column);
        UNROLL for (int i = 0; i < USED; i++) {
            if (factor[i] != 0.f) sum = sum + load<End::N>(pairs, (token * USED + i) * WIDTH + column) * factor[i];
        }
        end(token, column, sum);
    }
}
