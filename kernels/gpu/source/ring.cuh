// Where the rows that a layer keeps of a sequence lie: all of them in its pages, or for a window the last ones in a ring
// in its block. Either way they come in spans of SPAN positions, whose inner layout is the layer's own.
//
// A ring has room for its window and 63 more rows. A shorter part writes all its rows there, and a later step may go
// back as far. A longer part fills the span that it starts in and spills its other rows to scratch memory, from where
// `keep_last` takes those that the next step can see.
#pragma once
#include "step.cuh"

// SPANS is the size of the ring, or 0 for pages. ROW_BYTES is what a token takes.
template <u32 SPANS, u32 ROW_BYTES> struct Kept {
    static constexpr u32 SPAN = SPANS ? 64 : PAGE;

    u64 offset; // Of the layer, in a page or in the block.
    u64 spill;  // A span for each 32 rows of the step.

    static DEVICE u32 first_spilled(const Part& part) { return part.len < SPAN ? ~0u : (part.start + SPAN - 1) / SPAN * SPAN; }

    DEVICE u8* in_ring(const Part& part, u32 position) const {
        return (u8*)(part.block + offset) + (u64)(position / SPAN % SPANS) * (SPAN * ROW_BYTES);
    }

    // The span that holds `position` during this step.
    DEVICE u8* span(const Part& part, u32 position) const {
        if constexpr (SPANS == 0) {
            return (u8*)(part.pages[position / PAGE] + offset);
        } else {
            if (position < first_spilled(part)) return in_ring(part, position);
            return (u8*)spill + (u64)(part.first_row / 32 + (position - first_spilled(part)) / SPAN) * (SPAN * ROW_BYTES);
        }
    }

    // For spans of [piece][SPAN][PIECE_BYTES], with a block for each row of the ring and each part.
    template <u32 PIECE_BYTES> DEVICE void keep_last(const Part* parts) const {
        constexpr u32 CHUNKS = PIECE_BYTES / 16;
        const Part part = parts[blockIdx.y];
        const u32 position = part.start + part.len - 1 - blockIdx.x;
        if (blockIdx.x >= part.len || position < first_spilled(part)) return;
        const uint4* from = (const uint4*)span(part, position);
        uint4* to = (uint4*)in_ring(part, position);
        for (u32 chunk = threadIdx.x; chunk < ROW_BYTES / 16; chunk += blockDim.x) {
            const u32 at = (chunk / CHUNKS * SPAN + position % SPAN) * CHUNKS + chunk % CHUNKS;
            to[at] = from[at];
        }
    }
};
