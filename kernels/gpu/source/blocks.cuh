// Rows that stand for blocks of SPAN tokens: pooling them, and keeping them in pages.
#pragma once
#include "row_terms.cuh"

// Where a sequence keeps the row of a block: pages hold f16 [PAGE / SPAN][WIDTH] from `offset` bytes on.
template <u32 SPAN, u32 WIDTH> DEVICE u16* paged_row(const Part& part, u64 offset, u32 block) {
    return (u16*)(part.pages[block / (PAGE / SPAN)] + offset) + block % (PAGE / SPAN) * WIDTH;
}

// Keeps `row` of token blockIdx.x there, if that token finishes a block.
template <u32 SPAN, u32 WIDTH, class Row>
DEVICE void append_block(Row row, const Part* parts, const Token* tokens, u64 offset) {
    const Token token = tokens[blockIdx.x];
    float* inverse = begin_row(row);
    if ((token.position + 1) % SPAN != 0) return;
    u16* out = paged_row<SPAN, WIDTH>(parts[token.part], offset, token.position / SPAN);
    each_of_row(row, blockIdx.x, inverse, [&](int column, auto v) { put(out + column, v); });
}

// Pools rows as `hearth_plugin::Pooling` says, over BLOCKS blocks. The grid is (token, SIZE channels).
//
// A sequence keeps its last inputs in a ring of RING rows of pairs of value and score. The threads of a part's first
// token do all that needs the ring and then renew it, each for its own channel, so nothing races.
// `input(row, position, column)` gives a pair of this step.
template <int SIZE, int SPAN, int BLOCKS, int RING, class Input>
DEVICE void pool(const Part* parts, const Token* tokens, u64 offset, float* out, Input input) {
    constexpr int WIDTH = BLOCKS * SIZE, KEPT = BLOCKS * SPAN;
    dependent_release();
    const Token token = tokens[blockIdx.x];
    const Part part = parts[token.part];
    const int channel = blockIdx.y * blockDim.x + threadIdx.x, end = part.start + part.len;
    dependent_wait();
    if (channel >= SIZE) return;

    float2* ring = (float2*)(part.block + offset);
    const auto row_of = [&](int position) { return (i64)part.first_row + position - part.start; };
    const auto mean = [&](int last) {
        float top = -1e30f, weights = 0, sum = 0;
        _Pragma("unroll 8") for (int i = last < KEPT - 1 ? SPAN : 0; i < KEPT; i++) {
            const int position = last + 1 - KEPT + i, column = i / SPAN * SIZE + channel;
            const float2 pair = position < part.start ? ring[position % RING * WIDTH + column]
                                                      : input(row_of(position), position, column);
            const float higher = fmaxf(top, pair.y), keep = fast_exp(top - higher), weight = fast_exp(pair.y - higher);
            top = higher, weights = weights * keep + weight, sum = sum * keep + weight * pair.x;
        }
        out[row_of(last) * SIZE + channel] = sum * fast_reciprocal(weights);
    };

    const int whole = part.start + KEPT - 1;
    if ((token.position + 1) % SPAN != 0) out[(i64)blockIdx.x * SIZE + channel] = 0;
    else if (token.position >= whole) mean(token.position);
    if (token.position != part.start) return;
    NO_UNROLL for (int last = part.start / SPAN * SPAN + SPAN - 1; last < min(end, whole); last += SPAN) mean(last);
    _Pragma("unroll 4") for (int position = max(part.start, end - RING); position < end; position++) {
        UNROLL for (int column = channel; column < WIDTH; column += SIZE) {
            ring[position % RING * WIDTH + column] = input(row_of(position), position, column);
        }
    }
}
