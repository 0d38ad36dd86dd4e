// A causal convolution of each channel with its own taps.
//
// A sequence's tail, its last TAPS − 1 inputs as [token][channel], lies in its block. A thread takes N channels of
// a run of RUN tokens. Only a part's first run reads the tail, so that run also writes the new one and nothing races.
#pragma once
#include "floats.cuh"
#include "runs.cuh"

// `x` has rows of STRIDE values, and `end(row, channel, Floats<N>)` stores the results.
template <int CHANNELS, int TAPS, int STRIDE, int N, int RUN, class End>
DEVICE void conv(const Part* parts, int count, u64 offset, const float* x, const float* taps, End end) {
    constexpr int KEPT = TAPS - 1;
    static_assert(KEPT <= RUN && CHANNELS % N == 0 && STRIDE % N == 0);
    dependent_release();
    const int channel = (blockIdx.x * blockDim.x + threadIdx.x) * N;
    const Run run = find_run<RUN>(parts, count, blockIdx.y);
    if (channel >= CHANNELS || run.len == 0) return dependent_wait();

    Floats<N> weights[TAPS], window[KEPT + RUN];
    UNROLL for (int i = 0; i < TAPS; i++) weights[i] = load_floats<N>(taps + channel * TAPS + i * N);
    float* tail = (float*)(run.part.block + offset) + channel;
    if (run.start == 0) {
        UNROLL for (int i = 0; i < KEPT; i++) window[i] = load_floats<N>(tail + i * CHANNELS);
    }
    if (!run.part.again) dependent_wait();

    const int first = run.part.first_row + run.start;
    x += (i64)first * STRIDE + channel;
    UNROLL for (int i = -KEPT; i < RUN; i++) {
        if (i < 0 ? run.start > 0 : i < run.len) window[KEPT + i] = load_floats<N>(x + i * STRIDE);
    }
    UNROLL for (int token = 0; token < RUN; token++) {
        if (token >= run.len) break;
        Floats<N> sums = {};
        UNROLL for (int i = 0; i < N * TAPS; i++) {
            sums[i / TAPS] += weights[i / N][i % N] * window[token + i % TAPS][i / TAPS];
        }
        if (!run.part.again) end(first + token, channel, sums);
        if (token + 1 == run.part.len && !run.part.tentative) {
            UNROLL for (int i = 0; i < KEPT; i++) store_floats(tail + i * CHANNELS, window[token + 1 + i]);
        }
    }
    if (run.start == 0 && run.part.len > RUN) {
        const float* last = x + (i64)(run.part.len - KEPT) * STRIDE;
        UNROLL for (int i = 0; i < KEPT; i++) store_floats(tail + i * CHANNELS, load_floats<N>(last + i * STRIDE));
    }
    if (run.part.again) dependent_wait();
}
