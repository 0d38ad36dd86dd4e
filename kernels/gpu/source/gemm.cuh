// A dense product for reading: f16 activations [token][COLS] times a stored ROWS × COLS matrix.
//
// The grid is (token tile in its band, row tile, band), so that blocks that run together share their inputs in L2.
#pragma once
#include "floats.cuh"
#include "tile.cuh"

// Calls `use(first row, Floats<N>)` on this lane's results for one token, four at a time if that divides a row.
template <Tile T, class W, int ROWS, int COLS, class Use>
DEVICE void for_own_results(const Weights<T, W, ROWS, COLS, 4>& weights, int n, int e, Use use) {
    constexpr int N = ROWS % 4 == 0 ? 4 : 1;
    UNROLL for (int first = 0; first < 4; first += N) {
        Floats<N> results;
        UNROLL for (int i = 0; i < N; i++) results[i] = weights.result(first + i, n, e);
        if (ROWS % (4 * T.quads()) == 0 || weights.row() + first < ROWS) use(weights.row() + first, results);
    }
}

// `end(token, column, Floats<N>)` stores the results. A tile's spare places repeat the last token, which so may come
// more than once: with no branch between the calls, what they load can be under way together.
//
// With GROUPS, that many such matrices follow each other, and each meets its own COLS values of a token's row.
template <Tile T, class W, int ROWS, int COLS, int GROUPS, class End>
DEVICE void gemm(const u8* matrix, const u16* rows, int tokens, End end) {
    const int first = (blockIdx.z * gridDim.x + blockIdx.x) * T.tokens;
    if (first >= tokens) return;
    auto token_of = [&](int i) { return min(first + i, tokens - 1); };
    const u32 tiles = ceil_div(ROWS, 4 * T.quads()), group = GROUPS == 1 ? 0 : blockIdx.y / tiles;
    Activations<T, COLS> x(dynamic_shared(), rows, [&](int i) { return token_of(i) * GROUPS + group; });
    matrix += (u64)group * ROWS * W::bytes(COLS);
    Weights<T, W, ROWS, COLS, 4> weights(dynamic_shared() + x.BYTES, matrix, blockIdx.y - group * tiles);
    if (!multiply(x, weights)) return;
    for_own_tokens<T>([&](int i, int n, int e) {
        for_own_results(weights, n, e, [&](int column, auto results) {
            end(token_of(i), group * ROWS + column, results);
        });
    });
}
