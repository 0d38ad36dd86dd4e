// The gated delta rule, token by token: for steps of a few tokens, where latency is all.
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
};

// The first token's rows. `out` has rows of heads · size values.
struct DeltaRows {
    const float *q, *k, *v, *log_decay, *beta;
    float* out;
};

template <DeltaShape S> DEVICE float* state_of(const Part& part, u64 offset, int value) {
    return (float*)(part.block + offset) + value * S.size;
}

template <DeltaShape S> DEVICE void delta_by_token(const Part* parts, u64 offset, DeltaRows rows) {
    constexpr int OWN = S.size / 32;
    static_assert(S.size % 32 == 0);
    dependent_release();
    const Part part = parts[blockIdx.y];
    if (part.len == 0) return dependent_wait();
    const int value = blockIdx.x * 32 + threadIdx.x / 8 * 2, head = blockIdx.x / OWN, key = threadIdx.x % 8 * 4;
    float* home = state_of<S>(part, offset, value) + key;
    Floats<4> state[2][OWN];
    UNROLL for (int i = 0; i < 2 * OWN; i++) state[i / OWN][i % OWN] = load_floats<4>(home + 32 * i);
    dependent_wait();

    struct Inputs {
        Floats<4> q[OWN], k[OWN];
        Floats<2> v;
        float log_decay, beta;
    };
    auto load = [&](int row) {
        Inputs in;
        const int at = head % S.key_heads * S.size + key;
        UNROLL for (int i = 0; i < OWN; i++) {
            in.q[i] = load_floats<4>(rows.q + (u64)row * S.q_stride + at + 32 * i);
            in.k[i] = load_floats<4>(rows.k + (u64)row * S.k_stride + at + 32 * i);
        }
        in.v = load_floats<2>(rows.v + (u64)row * S.v_stride + value);
        in.log_decay = rows.log_decay[(u64)row * S.decay_stride + head];
        in.beta = rows.beta[(u64)row * S.beta_stride + head];
        return in;
    };

    Inputs next = load(part.first_row);
    NO_UNROLL for (int row = part.first_row, end = row + part.len; row < end; row++) {
        const Inputs in = next;
        if (row + 1 < end) next = load(row + 1);
        // All sums are over the old state and the raw q and k, so that one round of shuffles serves them.
        float qq = 0, kk = 0, qk = 0, sq[2] = {}, sk[2] = {};
        UNROLL for (int i = 0; i < 4 * OWN; i++) {
            const float q = in.q[i / 4][i % 4], k = in.k[i / 4][i % 4];
            qq += q * q, kk += k * k, qk += q * k;
            UNROLL for (int j = 0; j < 2; j++) sq[j] += state[j][i / 4][i % 4] * q, sk[j] += state[j][i / 4][i % 4] * k;
        }
        const float q_unit = fast_rsqrt((warp_sum<8>(qq) + S.epsilon) * S.size);
        const float k_unit = fast_rsqrt(warp_sum<8>(kk) + S.epsilon);
        const float decay = fast_exp(in.log_decay);
        qk = warp_sum<8>(qk);
        Floats<2> out;
        UNROLL for (int j = 0; j < 2; j++) {
            const float change = in.beta * k_unit * (in.v[j] - decay * k_unit * warp_sum<8>(sk[j]));
            out[j] = q_unit * (decay * warp_sum<8>(sq[j]) + qk * change);
            UNROLL for (int i = 0; i < 4 * OWN; i++) {
                state[j][i / 4][i % 4] = decay * state[j][i / 4][i % 4] + change * in.k[i / 4][i % 4];
            }
        }
        if (key == 0) store_floats(rows.out + (u64)row * S.heads * S.size + value, out);
    }
    UNROLL for (int i = 0; i < 2 * OWN; i++) store_floats(home + 32 * i, state[i / OWN][i % OWN]);
}
