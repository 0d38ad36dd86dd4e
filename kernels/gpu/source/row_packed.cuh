// Appends generated rows to pages in 8 bits.
#pragma once
#include "packed.cuh"
#include "row.cuh"

// As `append_rows`. A thread computes a whole run.
template <int SIZE, int FIRST, class Row, class Kept>
DEVICE void append_packed(Row row, const Part* parts, const Token* tokens, Kept kept) {
    const Token token = tokens[blockIdx.x];
    u16* span = (u16*)kept.span(parts[token.part], token.position);
    row.template prepare<ROW_THREADS>(begin_row(row), blockIdx.x, 1);
    NO_UNROLL for (u32 column = threadIdx.x * Packed::RUN; column < Row::WIDTH; column += ROW_THREADS * Packed::RUN) {
        float values[Packed::RUN];
        UNROLL for (u32 at = 0; at < Packed::RUN; at += 4) {
            const Floats<4> some = four(row, blockIdx.x, column + at);
            UNROLL for (u32 i = 0; i < 4; i++) values[at + i] = some[i];
        }
        const u32 place = (FIRST + column / SIZE) * Kept::SPAN + token.position % Kept::SPAN;
        Packed::store(span, (place * SIZE + column % SIZE) / Packed::RUN, values);
    }
}
