// The gated delta rule for reading, 32 tokens at a time on the matrix units. Operands are f16, sums and state f32.
//
// In a chunk, let Gᵢ be the sum of the log decays up to token i, and S the state before it. With Dᵢⱼ = exp(Gᵢ − Gⱼ),
//     T = (I + L)⁻¹ diag(β), where Lᵢⱼ = βᵢ Dᵢⱼ kᵢ·kⱼ for j < i      Pᵢⱼ = Dᵢⱼ qᵢ·kⱼ for j ≤ i
//     U = T (V − diag(exp G) K S)      O = diag(exp G) Q S + P U      S ← exp(Gₗₐₛₜ) S + Kᵀ diag(exp(Gₗₐₛₜ − G)) U
// The first line needs no state: `delta_prepare` does it for all chunks at once. `delta_scan` walks the chunks with the
// second line transposed, where each result is laid out as the next product's left operand, so it stays in registers.
#pragma once
#include "delta.cuh"
#include "runs.cuh"

constexpr int CHUNK = 32;

// What the first kernel hands to the second, padded against bank conflicts. Past a part's end, tokens are zeros.
template <int SIZE> struct alignas(16) ChunkKeys {
    u16 q[CHUNK][SIZE + 8], k[CHUNK][SIZE + 8];
};

struct alignas(16) ChunkMix {
    u16 t[CHUNK][CHUNK + 8], p[CHUNK][CHUNK + 8];
    float since_start[CHUNK], until_end[CHUNK];
};

template <DeltaShape S> struct Chunk {
    ChunkKeys<S.size> keys[S.key_heads];
    ChunkMix mixes[S.heads];
};

// c += a · (columns 16k .. 16k + 16 of b)ᵀ, leaving out the rows of b before `from`.
template <int PITCH>
DEVICE void times_rows(float (&c)[4][4], const u32 (&a)[4], const u16 (&b)[CHUNK][PITCH], int k, int from = 0) {
    const int lane = lane_index();
    UNROLL for (int n = from / 8; n < 4; n += 2) {
        u32 m[4];
        ldmatrix(m, &b[8 * n + lane / 16 * 8 + lane % 8][16 * k + lane / 8 % 2 * 8]);
        mma(c[n], a, m[0], m[1]);
        mma(c[n + 1], a, m[2], m[3]);
    }
}

// Columns 16k .. 16k + 16 of a result, as a left operand.
template <int N> DEVICE void to_operand(u32 (&a)[4], const float (&c)[N][4], int k) {
    UNROLL for (int i = 0; i < 4; i++) {
        const float(&tile)[4] = c[2 * k + i / 2];
        a[i] = pack_halves_saturating(tile[i % 2 * 2], tile[i % 2 * 2 + 1]);
    }
}

template <DeltaShape S> DEVICE void normalize(u16 (&to)[CHUNK][S.size + 8], const float* from, int stride, int len) {
    UNROLL for (int first = 0; first < CHUNK; first += 16) {
        const int token = first + threadIdx.x / 8, key = threadIdx.x % 8 * 4;
        Floats<4> x[S.size / 32];
        float squares = 0;
        const float* row = from + min(token, len - 1) * stride + key;
        UNROLL for (int i = 0; i < S.size / 32; i++) x[i] = load_floats<4>(row + 32 * i);
        UNROLL for (int i = 0; i < S.size / 8; i++) squares += x[i / 4][i % 4] * x[i / 4][i % 4];
        const float unit = fast_rsqrt(warp_sum<8>(squares) + S.epsilon) * (token < len);
        UNROLL for (int i = 0; i < S.size / 32; i++) {
            auto pair = [&](int at) { return pack_halves(x[i][at] * unit, x[i][at + 1] * unit); };
            *(uint2*)&to[token][key + 32 * i] = {pair(0), pair(2)};
        }
    }
}

// The grid is (chunk, key head). Of the four warps, the even ones make T and the odd ones P, for a value head each.
template <DeltaShape S> DEVICE void delta_prepare(const Part* parts, int count, DeltaRows rows, Chunk<S>* chunks) {
    __shared__ ChunkKeys<S.size> keys;
    __shared__ Floats<4> lower[2][CHUNK][CHUNK / 4 + 1];
    const Run run = find_run<CHUNK>(parts, count, blockIdx.x);
    if (run.len == 0) return;
    const u64 first = run.part.first_row + run.start;
    normalize<S>(keys.q, rows.q + first * S.q_stride + blockIdx.y * S.size, S.q_stride, run.len);
    normalize<S>(keys.k, rows.k + first * S.k_stride + blockIdx.y * S.size, S.k_stride, run.len);
    __syncthreads();
    Chunk<S>& chunk = chunks[blockIdx.x];
    uint4* copy = (uint4*)&chunk.keys[blockIdx.y];
    for (u32 i = threadIdx.x; i < sizeof(keys) / 16; i += 4 * WARP) copy[i] = ((uint4*)&keys)[i];

    const int lane = lane_index(), g = lane / 4, t = lane % 4;
    const bool makes_p = warp_index() % 2;
    float dots[2][4][4] = {};
    UNROLL for (int i = 0; i < S.size / 8; i++) {
        u32 a[4];
        ldmatrix(a, &(makes_p ? keys.q : keys.k)[i % 2 * 16 + lane % 16][i / 2 * 16 + lane / 16 * 8]);
        times_rows(dots[i % 2], a, keys.k, i / 2);
    }

    auto& l = lower[warp_index() / 2];
    NO_UNROLL for (int head = blockIdx.y + warp_index() / 2 * S.key_heads; head < S.heads; head += 2 * S.key_heads) {
        ChunkMix& mix = chunk.mixes[head];
        const float beta = lane < run.len ? rows.beta[(first + lane) * S.beta_stride + head] : 0.f;
        const float log_decay = lane < run.len ? rows.log_decay[(first + lane) * S.decay_stride + head] : 0.f;
        // A decay below the floor leaves nothing either, and would cost the differences of the sums their precision.
        const float sum = warp_prefix_sum(fmaxf(log_decay, -30.f));
        UNROLL for (int r = 0; r < 4; r++) {
            const int i = 8 * r + g;
            const float own = shuffle(sum, i), own_beta = shuffle(beta, i);
            UNROLL for (int n = 0; n < 4; n++) {
                Floats<2> x = {};
                UNROLL for (int e = 0; e < 2 && n <= r; e++) {
                    const int j = 8 * n + 2 * t + e;
                    const float decay = fast_exp(own - shuffle(sum, j));
                    x[e] = j <= i ? decay * dots[r / 2][n][r % 2 * 2 + e] : 0.f;
                }
                if (makes_p) *(u32*)&mix.p[i][8 * n + 2 * t] = pack_halves(x[0], x[1]);
                else store_floats(l[i][2 * n + t / 2].x + t % 2 * 2, Floats<2>{{own_beta * x[0], own_beta * x[1]}});
            }
        }
        if (makes_p) {
            mix.since_start[lane] = fast_exp(sum);
            mix.until_end[lane] = fast_exp(shuffle(sum, CHUNK - 1) - sum);
            continue;
        }
        // Forward substitution, a column of T for each lane.
        __syncwarp();
        float column[CHUNK];
        UNROLL for (int i = 0; i < CHUNK; i++) {
            column[i] = i == lane ? beta : 0.f;
            UNROLL for (int j = 0; j < i; j += 4) {
                const Floats<4> four = load_floats<4>(l[i][j / 4].x);
                UNROLL for (int e = 0; e < 4 && j + e < i; e++) column[i] -= four[e] * column[j + e];
            }
            mix.t[i][lane] = float_to_half(column[i]);
        }
        __syncwarp();
    }
}

template <int SIZE, int VALUES> struct ChunkStage {
    ChunkKeys<SIZE> keys;
    ChunkMix mix;
    float v[CHUNK][VALUES + 4];
};

// Advances `state`, 16 values of a head by all keys, and gives the chunk's outputs before their last factor. Lane
// (g, t) has values 2g and 2g + 1 as the two halves of each result; `column` is the first one's place in the stage.
template <int SIZE, int VALUES>
DEVICE void advance_chunk(float (&state)[SIZE / 8][4], float (&out)[4][4], const ChunkStage<SIZE, VALUES>& stage,
                          int column) {
    const int lane = lane_index();
    auto token = [&](int i) { return i / 4 * 8 + lane % 4 * 2 + i % 2; };
    float rest[4][4] = {}, u[4][4] = {};
    u32 a[4];
    UNROLL for (int k = 0; k < SIZE / 16; k++) {
        to_operand(a, state, k);
        times_rows(rest, a, stage.keys.k, k);
        times_rows(out, a, stage.keys.q, k);
    }
    UNROLL for (int i = 0; i < 16; i++) {
        const float decay = stage.mix.since_start[token(i)];
        rest[i / 4][i % 4] = load_floats<2>(&stage.v[token(i)][column])[i / 2 % 2] - decay * rest[i / 4][i % 4];
        out[i / 4][i % 4] *= decay;
    }
    UNROLL for (int k = 0; k < 2; k++) to_operand(a, rest, k), times_rows(u, a, stage.mix.t, k, 16 * k);
    UNROLL for (int i = 0; i < SIZE / 2; i++) state[i / 4][i % 4] *= stage.mix.since_start[CHUNK - 1];
    UNROLL for (int k = 0; k < 2; k++) to_operand(a, u, k), times_rows(out, a, stage.mix.p, k, 16 * k);
    UNROLL for (int i = 0; i < 16; i++) u[i / 4][i % 4] *= stage.mix.until_end[token(i)];
    UNROLL for (int k = 0; k < 2; k++) {
        to_operand(a, u, k);
        UNROLL for (int n = 0; n < SIZE / 8; n += 2) {
            u32 m[4];
            ldmatrix_transposed(m, &stage.keys.k[16 * k + lane % 16][8 * n + lane / 16 * 8]);
            mma(state[n], a, m[0], m[1]);
            mma(state[n + 1], a, m[2], m[3]);
        }
    }
}

// The grid is (VALUES values of a head, part). A warp computes for each 16 values. Few of those run on a multiprocessor
// and nothing hides their delays, so four more warps do the copying.
template <DeltaShape S, int VALUES, int STAGES>
DEVICE void delta_scan(const Part* parts, u64 offset, DeltaRows rows, const Chunk<S>* chunks) {
    using Stage = ChunkStage<S.size, VALUES>;
    constexpr int COMPUTERS = VALUES / 16 * WARP, COPIERS = 4 * WARP, WIDTH = S.heads * S.size;
    static_assert(S.size % VALUES == 0 && STAGES >= 2);
    const Part part = parts[blockIdx.y];
    if (part.len == 0) return;
    Stage* stages = dynamic_shared<Stage>();
    const int count = ceil_div(part.len, CHUNK), first_value = blockIdx.x * VALUES, head = first_value / S.size;
    const bool computes = threadIdx.x < COMPUTERS;

    auto copy = [&]<class X>(X& to, const X& from) {
        UNROLL for (u32 first = 0; first < sizeof(X) / 16; first += COPIERS) {
            const u32 i = first + threadIdx.x % COPIERS;
            if (i < sizeof(X) / 16) copy_async((uint4*)&to + i, (const uint4*)&from + i);
        }
    };
    auto fetch = [&](int index) {
        if (index < count) {
            Stage& stage = stages[index % STAGES];
            const Chunk<S>& chunk = chunks[first_run<CHUNK>(part, blockIdx.y) + index];
            UNROLL for (int first = 0; first < CHUNK * VALUES; first += 4 * COPIERS) {
                const int at = first + threadIdx.x % COPIERS * 4, token = index * CHUNK + at / VALUES;
                const float* from = rows.v + (u64)(part.first_row + token) * S.v_stride + first_value + at % VALUES;
                copy_async(&stage.v[at / VALUES][at % VALUES], from, token < part.len);
            }
            copy(stage.keys, chunk.keys[head % S.key_heads]);
            copy(stage.mix, chunk.mixes[head]);
        }
        copy_commit();
    };

    const int column = threadIdx.x / 4 * 2, t = threadIdx.x % 4;
    float* home = state_of<S>(part, offset, first_value + column) + 2 * t;
    float* to = rows.out + (u64)(part.first_row + 2 * t) * WIDTH + first_value + column;
    float state[S.size / 8][4];
    if (computes) {
        UNROLL for (int i = 0; i < S.size / 4; i++) {
            const Floats<2> x = load_floats<2>(home + i % 2 * S.size + i / 2 * 8);
            state[i / 2][i % 2 * 2] = x[0], state[i / 2][i % 2 * 2 + 1] = x[1];
        }
    } else {
        NO_UNROLL for (int index = 0; index < STAGES - 1; index++) fetch(index);
    }
    NO_UNROLL for (int index = 0; index < count; index++) {
        copy_wait<STAGES - 2>();
        __syncthreads();
        if (!computes) {
            fetch(index + STAGES - 1);
            continue;
        }
        float out[4][4] = {};
        advance_chunk(state, out, stages[index % STAGES], column);
        const int left = part.len - index * CHUNK - 2 * t;
        const float unit = 1.f / sqrtf(S.size);
        UNROLL for (int i = 0; i < 8; i++) {
            const Floats<2> x = {{unit * out[i / 2][i % 2], unit * out[i / 2][2 + i % 2]}};
            if (i / 2 * 8 + i % 2 < left) store_floats(to + (i / 2 * 8 + i % 2) * WIDTH, x);
        }
        to += CHUNK * WIDTH;
    }
    if (!computes) return;
    UNROLL for (int i = 0; i < S.size / 4; i++) {
        const Floats<2> x = {{state[i / 2][i % 2 * 2], state[i / 2][i % 2 * 2 + 1]}};
        store_floats(home + i % 2 * S.size + i / 2 * 8, x);
    }
}
