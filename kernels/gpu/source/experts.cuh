// Routed experts for reading. A pair is one choice of one token, numbered token · used + choice.
//
// `route_tokens` chooses. `group_pairs` sorts the pairs by expert and cuts each expert's into batches of at most a
// tile. The two products run one block for each batch and tile of rows. Atomics decide a pair's place in its group, but
// no result depends on that place, so results repeat bit for bit.
//
// Hidden values pass from one product to the other as f16. The few that are too large leave a coarse copy and mark their
// row, which `fit_hidden` then gives a larger unit.
#pragma once
#include "functions.cuh"
#include "gemm.cuh"
#include "range.cuh"
#include "route.cuh"

struct ExpertsShape {
    int count, used, width, hidden;
    Mixing mixing;
    bool biased, in_units;
    int rank_stride, weights_stride;
};

// Places first .. first + len of the sorted pairs.
struct alignas(16) Batch {
    int expert, first, len, pad;
};

// An entry of `sorted` has the pair in its low bits, and above them the exponent of its row's unit, or the mark.
constexpr u32 PAIR_BITS = 24, PAIR_MASK = (1 << PAIR_BITS) - 1, TOO_LARGE = 1u << 31;
// Values from COPIED on have a copy, which after rounding is certain from TRUSTED on.
constexpr float COPIED = 60000.f, TRUSTED = 61440.f, COPY_UNIT = 65536.f;

struct Pass {
    int* ids;       // each pair's expert
    float* factors; // and its factor
    int* counts;    // each expert's pairs; zeros at first
    u16* hidden;    // a row for each sorted pair
    u16* coarse;    // the same, in units of COPY_UNIT
    int* turns;     // each pair's place among its expert's
    u32* sorted;    // the pairs, by expert
    Batch* batches; // padded with empty ones
    const float *gate_biases, *up_biases, *down_biases, *scales;
    const float* units; // of each token's row, if `in_units`
    int tokens, batch_len, batch_count;
    // Within a slot. As constants, they would give each mix of formats its own copy of every kernel.
    u32 gate_offset, up_offset, down_offset;
};

// A warp for each token.
template <ExpertsShape S> DEVICE void route_tokens(Pass pass, const float* rank, const float* weights) {
    const u64 token = (blockIdx.x * blockDim.x + threadIdx.x) / WARP, pair = token * S.used + lane_index();
    if (token >= pass.tokens) return;
    rank += token * S.rank_stride, weights += token * S.weights_stride;
    Choice choice = route<S.count, S.used, S.mixing>(rank, weights, pass.scales);
    if (lane_index() >= S.used) return;
    pass.ids[pair] = choice.expert;
    pass.factors[pair] = choice.factor;
    pass.turns[pair] = atomic_add(pass.counts + choice.expert, 1);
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

// A thread for each pair, and so for each batch. Every block sums the counts for itself, which saves a launch.
template <ExpertsShape S> DEVICE void group_pairs(Pass pass) {
    __shared__ int first_pair[S.count + 1], first_batch[S.count + 1];
    for (int i = threadIdx.x; i < S.count; i += blockDim.x) {
        first_pair[i] = pass.counts[i];
        first_batch[i] = ceil_div(pass.counts[i], pass.batch_len);
    }
    __syncthreads();
    if (warp_index() < 2) prefix_sums<S.count>(warp_index() == 0 ? first_pair : first_batch);
    __syncthreads();

    const int index = blockIdx.x * blockDim.x + threadIdx.x;
    if (index < pass.tokens * S.used) pass.sorted[first_pair[pass.ids[index]] + pass.turns[index]] = index;
    if (index >= pass.batch_count) return;
    int expert = 0;
    for (int end = S.count; end - expert > 1;) {
        const int middle = (expert + end) / 2;
        (first_batch[middle] <= index ? expert : end) = middle;
    }
    const int first = first_pair[expert] + (index - first_batch[expert]) * pass.batch_len;
    pass.batches[index] = {expert, first, max(0, min(pass.batch_len, first_pair[expert + 1] - first)), 0};
}

// Runs this block's batch, unless its expert has no slot, on the first of TILES that holds it.
template <class Product, Tile... TILES, class Rows> DEVICE void run_batch(Pass pass, const u64* slots, Rows* rows) {
    const Batch batch = pass.batches[blockIdx.y];
    const u8* slot = (const u8*)slots[batch.expert];
    if (batch.len == 0 || !slot) return;
    (void)((batch.len <= TILES.tokens && (Product::template run<TILES>(pass, batch, slot, rows), true)) || ...);
}

// hidden = activation(gate · x, up · x), from the tokens' rows.
template <ExpertsShape S, class Activate, class Gate, class Up> struct Widen {
    template <Tile T> static DEVICE void run(Pass pass, Batch batch, const u8* slot, const u16* rows) {
        auto token_of = [&](int i) { return (pass.sorted[batch.first + min(i, batch.len - 1)] & PAIR_MASK) / S.used; };
        Activations<T, S.width> x(dynamic_shared(), rows, token_of);
        Weights<T, Gate, S.hidden, S.width, 2> gate(x.ring + x.BYTES, slot + pass.gate_offset, blockIdx.x);
        Weights<T, Up, S.hidden, S.width, 2> up(gate.ring + gate.BYTES, slot + pass.up_offset, blockIdx.x);
        if (!multiply(x, gate, up) || gate.row() >= S.hidden) return;
        const u64 first = (u64)batch.first * S.hidden + gate.row();
        u16* out = pass.hidden + first;
        auto each_two = [&](auto use) {
            for_own_tokens<T>([&](int i, int n, int e) {
                const float unit = S.in_units ? __ldg(pass.units + token_of(i)) : 1.f;
                auto value = [&](int row) {
                    auto of = [&](auto& matrix, const float* biases) {
                        return biased<S.biased, S.hidden>(matrix.result(row, n, e) * unit, biases, batch.expert, gate.row() + row);
                    };
                    return Activate::of(of(gate, pass.gate_biases), of(up, pass.up_biases));
                };
                use(i, value(0), value(1));
            });
        };
        // One branch after all, so that none stands between the values.
        float peak = 0.f;
        each_two([&](int i, float a, float b) {
            peak = fmaxf(peak, fmaxf(fabsf(a), fabsf(b)));
            const u32 halves = pack_halves_saturating(a, b);
            if (i < batch.len) *(u32*)(out + i * S.hidden) = halves;
        });
        if (peak < COPIED) return;
        each_two([&](int i, float a, float b) {
            if (i >= batch.len || fmaxf(fabsf(a), fabsf(b)) < COPIED) return;
            *(u32*)(pass.coarse + first + i * S.hidden) = pack_halves_saturating(a / COPY_UNIT, b / COPY_UNIT);
            pass.sorted[batch.first + i] |= TOO_LARGE;
        });
    }
};

// A thread for each sorted pair. A warp takes its marked rows in turn.
template <ExpertsShape S> DEVICE void fit_hidden(Pass pass) {
    const u32 own = blockIdx.x * blockDim.x + threadIdx.x, lane = lane_index();
    for (u32 marked = ballot(own < pass.tokens * S.used && pass.sorted[own] >= TOO_LARGE); marked; marked &= marked - 1) {
        const u64 place = own - lane + __popc(~marked & (marked - 1));
        u16* row = pass.hidden + place * S.hidden;
        auto value = [&](int column) {
            const float fine = half_to_float(row[column]);
            return fabsf(fine) >= TRUSTED ? half_to_float(pass.coarse[place * S.hidden + column]) * COPY_UNIT : fine;
        };
        float peak = 0.f;
        for (int column = lane; column < S.hidden; column += WARP) peak = fmaxf(peak, fabsf(value(column)));
        const int exponent = unit_exponent(warp_max(peak));
        for (int column = lane; column < S.hidden; column += WARP) {
            row[column] = float_to_half_saturating(value(column) * power_of_two(-exponent));
        }
        if (place == own) pass.sorted[own] = (pass.sorted[own] & PAIR_MASK) | exponent << PAIR_BITS;
    }
}

// down · hidden, into a row for each pair.
template <ExpertsShape S, class Down> struct Narrow {
    template <Tile T> static DEVICE void run(Pass pass, Batch batch, const u8* slot, float* rows) {
        auto place_of = [&](int i) { return batch.first + min(i, batch.len - 1); };
        Activations<T, S.hidden> x(dynamic_shared(), pass.hidden, place_of);
        Weights<T, Down, S.width, S.hidden, 4> down(x.ring + x.BYTES, slot + pass.down_offset, blockIdx.x);
        // Loaded ahead and passed around the warp, so that no store waits for its address.
        u32 pairs[ceil_div(T.tokens, WARP)];
        UNROLL for (int i = 0; i < T.tokens; i += WARP) pairs[i / WARP] = pass.sorted[place_of(i + lane_index())];
        if (!multiply(x, down)) return;
        for_own_tokens<T>([&](int i, int n, int e) {
            const u32 entry = shuffle(pairs[n / 4], i % WARP);
            float* row = rows + (u64)(entry & PAIR_MASK) * S.width;
            const float unit = power_of_two(entry >> PAIR_BITS);
            for_own_results(down, n, e, [&](int column, auto results) {
                UNROLL for (int j = 0; j < sizeof(results) / 4; j++) {
                    results[j] = biased<S.biased, S.width>(results[j] * unit, pass.down_biases, batch.expert, column + j);
                }
                if (i < batch.len) store_floats(row + column, results);
            });
        });
    }
};
