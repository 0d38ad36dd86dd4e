// The gated delta rule, token by token: for steps of a few tokens, where latency is all. With a decay for
// each key value it serves reading too, since the chunks of delta_chunks.cuh need one decay for a head.
//
// A sequence's state lies in its block as f32 [head][value][key]. The values of a head do not interact, so a block
// takes 32 of them, and eight lanes share two. The grid is (32 values of a head, part).
#pragma once
#include "floats.cuh"
#include "step.cuh"

// Strides count the values from one token's row to the next.
struct DeltaShape {
    int size, heads, key_heads;
    int q_stride, k_stride, v_stride, decay_stride, beta_stride;
    float epsilon;
    bool decays_by_key;
};

// The first token's rows. `out` has rows of heads · size values.
struct DeltaRows {
    const float *q, *k, *v, *log_decay, *beta;
    float* out;
};

template <DeltaShape S> DEVICE float* state_of(const Part& part, u64 offset, int value) {
    return (float*)(part.block + offset) + value * S.size;
}

// What a block needs of one token.
template <int SIZE> struct alignas(16) DeltaInputs {
    float q[SIZE], k[SIZE], v[32], decay, beta;
};

// Brings `len` tokens from `row` on to shared memory, all under way at once.
template <DeltaShape S> DEVICE void fetch_inputs(DeltaInputs<S.size>* to, const DeltaRows& rows, u64 row, int len) {
    const int head = blockIdx.x / (S.size / 32), keys = head % S.key_heads * S.size, at = 4 * threadIdx.x;
    const bool is_q = at < S.size, is_k = at < 2 * S.size;
    const float* from = is_q ? rows.q + keys : is_k ? rows.k + keys - S.size : rows.v + 32 * blockIdx.x - 2 * S.size;
    const int stride = is_q ? S.q_stride : is_k ? S.k_stride : S.v_stride;
    if (at < 2 * S.size + 32) {
        NO_UNROLL for (int i = 0; i < len; i++) copy_async((float*)(to + i) + at, from + (row + i) * stride + at);
    }
    copy_commit();
    if (const u32 i = threadIdx.x - 3 * WARP; i < len) {
        const float log_decay = rows.log_decay[(row + i) * S.decay_stride + head];
        to[i].beta = rows.beta[(row + i) * S.beta_stride + head];
        to[i].decay = S.decays_by_key ? 1.f : fast_exp(log_decay);
    }
    copy_wait();
    __syncthreads();
}

// Brings the decays of `len` tokens' key values to shared memory, without a barrier.
template <DeltaShape S, int MOST>
DEVICE void fetch_decays(float (*to)[S.size], const DeltaRows& rows, u64 row, int len) {
    if (threadIdx.x >= S.size) return;
    const float* from = rows.log_decay + blockIdx.x / (S.size / 32) * S.size + threadIdx.x;
    float logs[MOST];
    UNROLL for (int i = 0; i < MOST; i++) logs[i] = from[(row + min(i, len - 1)) * S.decay_stride];
    UNROLL for (int i = 0; i < MOST; i++) to[i][threadIdx.x] = fast_exp(logs[i]);
}

// Advances this lane's keys of two values by one token, and gives the two outputs.
template <DeltaShape S> DEVICE Floats<2> advance(Floats<4> (&state)[2][S.size / 32], const DeltaInputs<S.size>& in) {
    // All sums are over the old state and the raw q and k, so that their shuffles can go side by side.
    enum { QQ, KK, QK, SQ, SK = SQ + 2, SUMS = SK + 2 };
    float sums[SUMS] = {};
    Floats<4> keys[S.size / 32];
    UNROLL for (int i = 0; i < S.size / 32; i++) {
        const Floats<4> queries = load_floats<4>(in.q + 32 * i + threadIdx.x % 8 * 4);
        keys[i] = load_floats<4>(in.k + 32 * i + threadIdx.x % 8 * 4);
        UNROLL for (int e = 0; e < 4; e++) {
            const float q = queries[e], k = keys[i][e];
            sums[QQ] += q * q, sums[KK] += k * k, sums[QK] += q * k;
            UNROLL for (int j = 0; j < 2; j++) sums[SQ + j] += state[j][i][e] * q, sums[SK + j] += state[j][i][e] * k;
        }
    }
    UNROLL for (int i = 0; i < 3 * SUMS; i++) sums[i % SUMS] += shuffle_xor(sums[i % SUMS], 1 << i / SUMS);

    const float q_unit = fast_rsqrt((sums[QQ] + S.epsilon) * S.size), k_unit = fast_rsqrt(sums[KK] + S.epsilon);
    Floats<2> out;
    UNROLL for (int j = 0; j < 2; j++) {
        const float change = in.beta * k_unit * (in.v[threadIdx.x / 8 * 2 + j] - in.decay * k_unit * sums[SK + j]);
        out[j] = q_unit * (in.decay * sums[SQ + j] + sums[QK] * change);
        UNROLL for (int i = 0; i < S.size / 8; i++) {
            state[j][i / 4][i % 4] = in.decay * state[j][i / 4][i % 4] + change * keys[i / 4][i % 4];
        }
    }
    return out;
}

template <DeltaShape S> DEVICE void delta_by_token(const Part* parts, u64 offset, DeltaRows rows) {
    constexpr int OWN = S.size / 32, AT_ONCE = 8;
    static_assert(S.size % 32 == 0 && S.size <= 128);
    __shared__ DeltaInputs<S.size> inputs[AT_ONCE];
    __shared__ __align__(16) float decays[AT_ONCE][S.size];
    dependent_release();
    const Part part = parts[blockIdx.y];
    if (part.len == 0) return dependent_wait();
    const int value = blockIdx.x * 32 + threadIdx.x / 8 * 2;
    float* home = state_of<S>(part, offset, value) + threadIdx.x % 8 * 4;
    Floats<4> state[2][OWN];
    UNROLL for (int i = 0; i < 2 * OWN; i++) state[i / OWN][i % OWN] = load_floats<4>(home + 32 * i);
    if (!part.again) dependent_wait();

    NO_UNROLL for (int token = 0; token < part.len; token++) {
        const u64 row = part.first_row + token;
        if (token % AT_ONCE == 0) {
            if (token > 0) __syncthreads();
            const int len = min(AT_ONCE, part.len - token);
            if constexpr (S.decays_by_key) fetch_decays<S, AT_ONCE>(decays, rows, row, len);
            fetch_inputs<S>(inputs, rows, row, len);
        }
        if constexpr (S.decays_by_key) {
            UNROLL for (int i = 0; i < OWN; i++) {
                const Floats<4> decay = load_floats<4>(decays[token % AT_ONCE] + 32 * i + threadIdx.x % 8 * 4);
                UNROLL for (int e = 0; e < 8; e++) state[e / 4][i][e % 4] *= decay[e % 4];
            }
        }
        const Floats<2> out = advance<S>(state, inputs[token % AT_ONCE]);
        if (threadIdx.x % 8 == 0 && !part.again) store_floats(rows.out + row * S.heads * S.size + value, out);
    }
    if (part.tentative) return;
    UNROLL for (int i = 0; i < 2 * OWN; i++) store_floats(home + 32 * i, state[i / OWN][i % OWN]);
    if (part.again) dependent_wait();
}
