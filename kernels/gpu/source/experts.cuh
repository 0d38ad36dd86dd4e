// Routed experts for reading. A pair is one choice of one token, numbered token · USED + choice.
//
// `route_tokens` chooses, `group_pairs` sorts the pairs by expert and cuts each expert's into batches of at most a tile,
// and the two products run one block for each batch and tile of rows. Atomics decide a pair's place in its group, but
// no result depends on that place, so results repeat bit for bit.
#pragma once
#include "functions.cuh"
#include "gemm.cuh"
#include "route.cuh"

// Places first .. first + len of the sorted pairs. The list is padded with empty batches.
struct alignas(16) Batch {
    int expert, first, len, pad;
};

// A warp for each token. `counts` starts as zeros, and `turns` gets each pair's place in its group.
template <int COUNT, int USED, Mixing MIXING>
DEVICE void route_tokens(const float* rank, int rank_stride, const float* weights, int weights_stride, int tokens,
                         int* ids, float* factors, int* counts, int* turns) {
    const int token = (blockIdx.x * blockDim.x + threadIdx.x) / WARP, pair = token * USED + lane_index();
    if (token >= tokens) return;
    Choice choice = route<COUNT, USED, MIXING>(rank + (u64)token * rank_stride, weights + (u64)token * weights_stride);
    if (lane_index() >= USED) return;
    ids[pair] = choice.expert;
    factors[pair] = choice.factor;
    turns[pair] = atomic_add(counts + choice.expert, 1);
}

// Replaces N numbers by the sums of those before them, and puts the total after them. For one warp.
template <int N> DEVICE void prefix_sums(int* values) {
    int total = 0;
    UNROLL for (int first = 0; first <= N; first += WARP) {
        const int i = first + lane_index(), own = i < N ? values[i] : 0, sum = warp_prefix_sum(own);
        if (i <= N) values[i] = total + sum - own;
        total += shuffle(sum, WARP - 1);
    }
}

// A thread for each pair and each batch. Every block sums the counts for itself, which saves a launch.
template <int COUNT>
DEVICE void group_pairs(const int* ids, const int* counts, const int* turns, int pairs, int batch_len, int batch_count,
                        int* sorted, Batch* batches) {
    __shared__ int first_pair[COUNT + 1], first_batch[COUNT + 1];
    for (int i = threadIdx.x; i < COUNT; i += blockDim.x) {
        first_pair[i] = counts[i];
        first_batch[i] = ceil_div(counts[i], batch_len);
    }
    __syncthreads();
    if (warp_index() < 2) prefix_sums<COUNT>(warp_index() == 0 ? first_pair : first_batch);
    __syncthreads();

    const int index = blockIdx.x * blockDim.x + threadIdx.x;
    if (index < pairs) sorted[first_pair[ids[index]] + turns[index]] = index;
    if (index >= batch_count) return;
    int expert = 0;
    for (int end = COUNT; end - expert > 1;) {
        const int middle = (expert + end) / 2;
        (first_batch[middle] <= index ? expert : end) = middle;
    }
    const int first = first_pair[expert] + (index - first_batch[expert]) * batch_len;
    batches[index] = {expert, first, max(0, min(batch_len, first_pair[expert + 1] - first)), 0};
}

// Runs this block's batch, unless its expert has no slot, on the first of TILES that holds it.
template <class Product, Tile... TILES, class... Args>
DEVICE void run_batch(const Batch* batches, const u64* slots, Args... args) {
    const Batch batch = batches[blockIdx.y];
    const u8* slot = (const u8*)slots[batch.expert];
    if (batch.len == 0 || !slot) return;
    (void)((batch.len <= TILES.tokens && (Product::template run<TILES>(batch, slot, args...), true)) || ...);
}

// hidden = activation(gate · x) ⊙ up · x, as f16 rows in the order of the sorted pairs.
template <class Gate, class Up, int WIDTH, int HIDDEN, int USED, Function ACTIVATION> struct Widen {
    template <Tile T>
    static DEVICE void run(Batch batch, const u8* slot, u64 gate_at, u64 up_at, const int* sorted, const u16* rows, u16* hidden) {
        auto token_of = [&](int i) { return (u32)sorted[batch.first + min(i, batch.len - 1)] / USED; };
        Activations<T, WIDTH> x(dynamic_shared(), rows, token_of);
        Weights<T, Gate, HIDDEN, WIDTH, 2> gate(dynamic_shared() + x.BYTES, slot + gate_at, blockIdx.x);
        Weights<T, Up, HIDDEN, WIDTH, 2> up(gate.ring + gate.BYTES, slot + up_at, blockIdx.x);
        if (!multiply(x, gate, up) || gate.row() >= HIDDEN) return;
        u16* out = hidden + (u64)batch.first * HIDDEN + gate.row();
        for_own_tokens<T>([&](int i, int n, int e) {
            auto value = [&](int row) { return apply<ACTIVATION>(gate.result(row, n, e)) * up.result(row, n, e); };
            const u32 pair = pack_halves_saturating(value(0), value(1));
            if (i < batch.len) *(u32*)(out + i * HIDDEN) = pair;
        });
    }
};

// out = down · hidden, as f32 rows in the order of the pairs' numbers.
template <class Down, int WIDTH, int HIDDEN> struct Narrow {
    template <Tile T>
    static DEVICE void run(Batch batch, const u8* slot, u64 down_at, const int* sorted, const u16* hidden, float* out) {
        auto place_of = [&](int i) { return batch.first + min(i, batch.len - 1); };
        Activations<T, HIDDEN> x(dynamic_shared(), hidden, place_of);
        Weights<T, Down, WIDTH, HIDDEN, 4> down(dynamic_shared() + x.BYTES, slot + down_at, blockIdx.x);
        // Loaded ahead and passed around the warp, so that no store waits for its address.
        int pairs[ceil_div(T.tokens, WARP)];
        UNROLL for (int i = 0; i < T.tokens; i += WARP) pairs[i / WARP] = sorted[place_of(i + lane_index())];
        if (!multiply(x, down)) return;
        for_own_tokens<T>([&](int i, int n, int e) {
            float* row = out + (u64)shuffle(pairs[n / 4], i % WARP) * WIDTH;
            for_own_results(down, n, e, [&](int column, auto results) {
                if (i < batch.len) store_floats(row + column, results);
            });
        });
    }
};
