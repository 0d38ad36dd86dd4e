// Finds the likeliest token without reading the whole head, for guesses.
//
// A sketch holds each row in two bits a value. Tokens fall into CLASSES by their remainder, which parts neighbours such as
// digits. A warp finds the best of one class by the sketch, and then gives that token its true logit.
#pragma once
#include "formats.cuh"
#include "row.cuh"

// Columns are standardized, as trained heads differ much in theirs: `columns` has their means, which add the same to all
// logits, and then their deviations. A value is then about (code − 1.5) · its row's step. A lane has a group of 32 values in
// each span of 1,024.
template <u32 K, u32 ROWS> struct Sketch {
    static constexpr u32 GROUPS = ceil_div(K, 32), SPANS = ceil_div(GROUPS, WARP);
    // Bits 2i and 2i + 1 of a word's four bytes are the codes of its i-th four values.
    uint2 codes[ROWS][SPANS][WARP];
    float steps[ROWS];
};

// By a warp for each row.
template <class F, u32 K, u32 ROWS> DEVICE void draw_sketch(const u8* matrix, u64 columns, Sketch<K, ROWS>* sketch) {
    const u32 row = (blockIdx.x * blockDim.x + threadIdx.x) / WARP;
    if (row >= ROWS) return;
    matrix += (u64)row * F::bytes(K);
    const auto each_standard = [&](u32 group, auto use) {
        each_four<F, K>(matrix, group, [&](int i, Floats<4> v) {
            const Floats<4> mean = load<4>(columns, 32 * group + 4 * i), deviation = load<4>(columns, K + 32 * group + 4 * i);
            use(i, map(v, [&](float value, int j) { return (value - mean[j]) * fast_reciprocal(deviation[j]); }));
        });
    };
    float squares = 0.f;
    NO_UNROLL for (u32 group = lane_index(); group < sketch->GROUPS; group += WARP) {
        each_standard(group, [&](int, Floats<4> v) { squares += total(v * v); });
    }
    // The best step for normally distributed values is their deviation.
    const float step = sqrtf(warp_sum(squares) / K), inverse = step > 0.f ? 1.f / step : 0.f;
    sketch->steps[row] = step;
    NO_UNROLL for (u32 span = 0; span < sketch->SPANS; span++) {
        u32 words[2] = {};
        each_standard(span * WARP + lane_index(), [&](int i, Floats<4> v) {
            UNROLL for (int j = 0; j < 4; j++) {
                words[i / 4] |= (u32)fminf(fmaxf(v[j] * inverse + 2.f, 0.f), 3.f) << (8 * j + i % 4 * 2);
            }
        });
        sketch->codes[row][span][lane_index()] = {words[0], words[1]};
    }
}

// For one token's row `x`. `out` gets each class's logit, and then each one's token.
template <class F, u32 ROWS, u32 CLASSES, class Row, u32 K = Row::WIDTH>
DEVICE void shortlist(const u8* matrix, u64 columns, const Sketch<K, ROWS>* sketch, Row x, float* out) {
    constexpr u32 SPANS = Sketch<K, ROWS>::SPANS, AT_ONCE = ceil_div(12, SPANS);
    static_assert(4 * ROW_THREADS == 32 * WARP);
    // Groups are padded, so that lanes read different banks.
    __shared__ __align__(16) float values[SPANS * WARP][36];
    __shared__ u32 rounded[SPANS * WARP][9];
    __shared__ float largest[ROW_THREADS / WARP];
    const u32 own = blockIdx.x * (ROW_THREADS / WARP) + uniform_warp_index(), lane = lane_index();
    prefetch_floats(columns + 4 * K, K);
    x.template prepare<ROW_THREADS>(begin_row(x), 0, 1);
    Floats<4> scaled[SPANS];
    float most = 1e-30f;
    UNROLL for (u32 span = 0; span < SPANS; span++) {
        const u32 column = 4 * (span * ROW_THREADS + threadIdx.x);
        const Floats<4> v = column < K ? four(x, 0, column) : Floats<4>{};
        put(&values[column / 32][column % 32], v);
        scaled[span] = column < K ? v * load<4>(columns, K + column) : v;
        UNROLL for (int j = 0; j < 4; j++) most = fmaxf(most, fabsf(scaled[span][j]));
    }
    largest[warp_index()] = warp_max(most);
    __syncthreads();
    const float inverse = 127.f / warp_max(largest[lane % (ROW_THREADS / WARP)]);
    UNROLL for (u32 span = 0; span < SPANS; span++) {
        rounded[span * WARP + threadIdx.x / 8][threadIdx.x % 8] = to_bytes(scaled[span], inverse);
    }
    __syncthreads();
    if (own >= CLASSES) return;

    u32 bytes[SPANS][8];
    int sum = 0;
    UNROLL for (u32 i = 0; i < 8 * SPANS; i++) {
        bytes[i / 8][i % 8] = rounded[i / 8 * WARP + lane][i % 8];
        sum = dp4a(bytes[i / 8][i % 8], bits::EACH, sum);
    }
    float best = -INFINITE;
    u32 token = own;
    NO_UNROLL for (u32 first = own; first < ROWS; first += AT_ONCE * CLASSES) {
        uint2 codes[AT_ONCE][SPANS];
        float steps[AT_ONCE];
        UNROLL for (u32 n = 0; n < AT_ONCE; n++) {
            const u32 row = first + n * CLASSES < ROWS ? first + n * CLASSES : own;
            UNROLL for (u32 span = 0; span < SPANS; span++) codes[n][span] = sketch->codes[row][span][lane];
            steps[n] = sketch->steps[row];
        }
        UNROLL for (u32 n = 0; n < AT_ONCE; n++) {
            int dot = 0;
            UNROLL for (u32 i = 0; i < 8 * SPANS; i++) {
                const u32 word = i % 8 < 4 ? codes[n][i / 8].x : codes[n][i / 8].y;
                dot = dp4a(word >> i % 4 * 2 & 3 * bits::EACH, bytes[i / 8][i % 8], dot);
            }
            const float score = steps[n] * warp_sum(2 * dot - 3 * sum);
            if (score > best && first + n * CLASSES < ROWS) best = score, token = first + n * CLASSES;
        }
    }

    float logit = 0.f;
    UNROLL for (u32 span = 0; span < SPANS; span++) {
        each_four<F, K>(matrix + (u64)token * F::bytes(K), span * WARP + lane, [&](int i, Floats<4> v) {
            logit += total(v * load_floats<4>(&values[span * WARP + lane][4 * i]));
        });
    }
    logit = warp_sum(logit);
    if (lane == 0) out[own] = logit, ((u32*)out)[CLASSES + own] = token;
}
