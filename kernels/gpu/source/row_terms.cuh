// The terms of a generated `Row` that combine several of its columns, and a store for rows too wide for one block.
#pragma once
#include "row.cuh"

template <int N> DEVICE Floats<N> clamp(Floats<N> v, float low, float high) {
    return map(v, [&](float x, int) { return fminf(fmaxf(x, low), high); });
}

// The sum of COUNT consecutive runs of LEN columns.
template <u32 COUNT, u32 LEN, class Values> DEVICE auto sum_runs(u32 column, Values values) {
    const u32 first = column / LEN * (COUNT * LEN) + column % LEN;
    auto sum = values(first);
    _Pragma("unroll 8") for (u32 run = 1; run < COUNT; run++) sum = sum + values(first + run * LEN);
    return sum;
}

// What `prepare` has left in shared memory.
template <int N> DEVICE Floats<N> prepared(const float* from) {
    return map(Floats<N>{}, [&](float, int i) { return from[i]; });
}

// Writes the sum of each of RUNS runs of SIZE columns to sums[token · STRIDE + run], with a warp for each.
template <int THREADS, int RUNS, int SIZE, int N, int STRIDE, class Values>
DEVICE void find_sums(float* sums, int tokens, Values values) {
    for (int item = uniform_warp_index(); item < tokens * RUNS; item += THREADS / WARP) {
        Floats<N> sum{};
        _Pragma("unroll 4") for (int column = lane_index() * N; column < SIZE; column += WARP * N) {
            sum = sum + values(item / RUNS, item % RUNS * SIZE + column);
        }
        const float all = warp_sum(total(sum));
        if (lane_index() == 0) sums[item / RUNS * STRIDE + item % RUNS] = all;
    }
    __syncthreads();
}

// Divides each line of a square by its sum plus epsilon. Lines are APART values apart, and their own values STEP.
template <int SIZE, int APART, int STEP> DEVICE void balance(float (&square)[SIZE * SIZE], float epsilon) {
    UNROLL for (int line = 0; line < SIZE; line++) {
        float sum = epsilon;
        UNROLL for (int i = 0; i < SIZE; i++) sum += square[line * APART + i * STEP];
        const float share = fast_reciprocal(sum);
        UNROLL for (int i = 0; i < SIZE; i++) square[line * APART + i * STEP] *= share;
    }
}

// Writes each token's square, balanced as `hearth_plugin::Sinkhorn` says, from out[token · STRIDE] on. The steps depend
// on each other, so one thread's registers are the fastest place for them.
template <int SIZE, int STRIDE, class Values>
DEVICE void find_balanced(float* out, int tokens, int iterations, float epsilon, Values values) {
    if (threadIdx.x < tokens) {
        float square[SIZE * SIZE];
        UNROLL for (int i = 0; i < SIZE * SIZE; i++) square[i] = values(threadIdx.x, i)[0];
        UNROLL for (int row = 0; row < SIZE * SIZE; row += SIZE) {
            float top = square[row];
            UNROLL for (int i = 1; i < SIZE; i++) top = fmaxf(top, square[row + i]);
            UNROLL for (int i = 0; i < SIZE; i++) square[row + i] = fast_exp(square[row + i] - top);
        }
        balance<SIZE, SIZE, 1>(square, 0.f);
        UNROLL for (float& value : square) value += epsilon;
        balance<SIZE, 1, SIZE>(square, epsilon);
        NO_UNROLL for (int round = 1; round < iterations; round++) {
            balance<SIZE, SIZE, 1>(square, epsilon);
            balance<SIZE, 1, SIZE>(square, epsilon);
        }
        UNROLL for (int i = 0; i < SIZE * SIZE; i++) out[threadIdx.x * STRIDE + i] = square[i];
    }
    __syncthreads();
}

// Stores the row of token blockIdx.x, together with the other blocks along y from `first` on.
template <class T, class Row> DEVICE void store_shared_rows(Row row, T* out, u32 first) {
    constexpr u32 ROUND = ROW_THREADS * Row::N;
    out += (i64)blockIdx.x * Row::WIDTH;
    row.template prepare<ROW_THREADS>(begin_row(row), blockIdx.x, 1);
    _Pragma("unroll 2") for (u32 column = (blockIdx.y - first) * ROUND + threadIdx.x * Row::N; column < Row::WIDTH;
                             column += (gridDim.y - first) * ROUND) {
        put(out + column, row(blockIdx.x, column));
    }
}

// A `Row` as one group of a grouped product sees it: from column `shift` on.
template <class Whole> struct Shifted : Whole {
    int shift;

    DEVICE void warm(int token, int column) const { Whole::warm(token, shift + column); }
    DEVICE auto operator()(int token, int column) const { return Whole::operator()(token, shift + column); }
};

template <class Whole> DEVICE Shifted<Whole> shifted(Whole whole, int shift) { return {whole, shift}; }

// Brings rows from mapped memory, with a thread for each value. The grid is (token, ROW_THREADS columns).
template <int WIDTH> DEVICE void copy_rows(u64 from, float* out) {
    dependent_release();
    const i64 column = blockIdx.y * ROW_THREADS + threadIdx.x, index = (i64)blockIdx.x * WIDTH + column;
    const float value = column < WIDTH ? load<1>(from, index)[0] : 0.f;
    dependent_wait();
    if (column < WIDTH) out[index] = value;
}
