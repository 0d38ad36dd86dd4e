// Products of a matrix with the rows of a few tokens.
//
// For one token, every block computes the input for itself. For several, a kernel before may have done so once.
#pragma once
#include "matvec_stream.cuh"

// Stands in for a `Row` whose tokens `prepare_input` has left in device memory.
struct Prepared {
    static constexpr int NORMS = 0;
    u8* rows;

    DEVICE void prefetch() const {}
};

// Gives the input for `tokens` rows of `x` from `first` on. `own` is room for it in shared memory.
template <class Tile, u32 THREADS, u32 T, bool KEEPS, class Row>
DEVICE auto take_input(Row& x, InputOf<Tile> own, float* inverse, u32 first, u32 tokens) {
    if constexpr (requires { x.rows; }) {
        const auto stored = InputOf<Tile>{x.rows}.from(first);
        return KEEPS || !Tile::STAGED ? stored : stored.template copied<THREADS>(own.base, tokens);
    } else if constexpr (Tile::STAGED) {
        x.template prepare<THREADS>(inverse, first, tokens);
        fill<Tile::K, THREADS, T>(tokens, [&](u32 token, u32 column) { return four(x, first + token, column); }, own);
        return own;
    } else {
        x.template prepare<THREADS>(inverse, first, tokens);
        return Unstaged<Row>{x, first};
    }
}

// An `End` that also hands the host what it stores, so that the link works while the product does.
template <u32 WIDTH, class End> struct Mirrored : End {
    const float* stored;
    float* mirror;

    DEVICE void operator()(int token, int column, Floats<1> result) const {
        End::operator()(token, column, result);
        mirror[token * WIDTH + column] = stored[token * WIDTH + column];
    }
};

template <u32 WIDTH, class End> DEVICE Mirrored<WIDTH, End> mirrored(End end, u64 stored, u64 mirror) {
    return {end, (const float*)stored, (float*)mirror};
}

// A block's whole work in a product, for T tokens from blockIdx.y · T on.
template <class Tile, u32 THREADS, u32 T, class Row, class End>
DEVICE void product(u64 matrix, int all_rows, int block, u32 all_tokens, Row x, End end) {
    using Own = Stream<Tile>;
    using In = InputOf<Tile>;
    // Two blocks share a multiprocessor's registers, and three quarters of a thread's may hold its input.
    constexpr bool KEEPS = Own::SAME_CHUNK && (T == 1 || T * Tile::PER_LANE * sizeof(typename In::Unit) * THREADS <= 96 << 10);
    const u32 warp = uniform_warp_index(), first_row = block * Tile::ROWS;
    const u32 rows = max(min((int)Tile::ROWS, all_rows - (int)first_row), 0);
    const u32 first = blockIdx.y * T, tokens = T == 1 ? 1 : min(T, all_tokens - first);
    Shared shared;
    Own stream{shared.take(Own::RINGS), shared.take<float>(T * Own::PARTIALS), warp};
    const In room{shared.take(Tile::STAGED ? T * In::BYTES : 0)};
    float* inverse = shared.take<float>(T * Row::NORMS);

    dependent_release();
    x.prefetch();
    stream.start({(const u8*)matrix + (u64)first_row * Own::ROW_BYTES, warp < Tile::WARPS ? rows : 0});
    end.prefetch();
    dependent_wait();
    if (rows == 0) return;
    if (const u32 row = threadIdx.x / T * 32, token = threadIdx.x % T; row < rows && token < tokens) {
        end.warm(first + token, first_row + row);
    }
    const auto input = take_input<Tile, THREADS, T, KEEPS>(x, room, inverse, first, tokens);
    if (warp < Tile::WARPS) stream.template run<T, KEEPS>(input, tokens);
    __syncthreads();
    NO_UNROLL for (u32 item = threadIdx.x; item < tokens * Tile::ROWS; item += THREADS) {
        const u32 token = T == 1 ? 0 : item / Tile::ROWS, row = item - token * Tile::ROWS;
        if (row < rows) end(first + token, first_row + row, Floats<1>{Own::result(stream.partials, token, row)});
    }
}
