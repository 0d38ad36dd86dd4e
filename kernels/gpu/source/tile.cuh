// One block's tile of a product of stored weights with f16 activations, on the matrix units with f32 sums.
//
// Weights are the instruction's left operand and never exist as f16 outside registers: their stored bytes are copied to
// shared memory, and each lane decodes the values that it feeds. That works because a product may take its columns in
// any order. Of a run of 128 columns, lane (g, t) = (lane / 4, lane % 4) takes the t-th 32, a `Group`, from each of its
// own rows and from token g of each eight. Warps share the tokens and split the rows, so a weight is decoded once a
// tile. A lane's rows are neighbours, which lets it store its results as vectors.
#pragma once
#include "formats.cuh"

// src/tile.rs chooses it.
struct Tile {
    int tokens; // a multiple of 8
    int warps;  // side by side along the rows
    int slices; // sets of such warps, each on its own 128 columns of a step: for products with few tiles
    int stages; // steps in shared memory at once
    int shared; // bytes that the launch gives

    constexpr int threads() const { return warps * slices * WARP; }
    constexpr int depth() const { return slices * 128; }
    constexpr int quads() const { return warps * 8; }
    // Whether it takes its tokens 16 at a time.
    constexpr bool pairs() const { return HAS_MMA_PAIR && tokens % 16 == 0; }
};

// A quad is the four lanes with the same rows.
template <Tile T> DEVICE u32 quad_index() { return threadIdx.x / 4 % T.quads(); }
template <Tile T> DEVICE u32 slice_index() { return T.slices == 1 ? 0 : threadIdx.x / (T.warps * WARP); }

// The tile's tokens. Their 16-byte chunks are shuffled so that neither copies nor loads meet in a bank.
template <Tile T, int COLS> struct Activations {
    static constexpr int PITCH = 2 * T.depth(), STAGE = T.tokens * PITCH, BYTES = T.stages * STAGE;
    // Eight threads copy a line of 128 bytes.
    static constexpr int LINES = PITCH / 128, AT_ONCE = T.threads() / 8, PASSES = ceil_div(T.tokens, AT_ONCE);
    u8* ring;
    const uint4* x;
    u32 starts[PASSES];

    // The tile's i-th token is row `row_of(i)` of `rows`.
    template <class RowOf>
    DEVICE Activations(u8* ring, const u16* rows, RowOf row_of) : ring(ring), x((const uint4*)rows) {
        UNROLL for (int pass = 0; pass < PASSES; pass++) {
            starts[pass] = row_of(pass * AT_ONCE + threadIdx.x / 8) * (COLS / 8) + threadIdx.x % 8;
        }
    }

    static DEVICE u32 place(u32 token, u32 line, u32 chunk) {
        return token * PITCH + line * 128 + (chunk ^ line % 2 * 2 ^ token % 2) * 16;
    }

    DEVICE void fetch(u32 step) const {
        u8* stage = ring + step % T.stages * STAGE;
        UNROLL for (int i = 0; i < PASSES * LINES; i++) {
            const int pass = i / LINES, line = i % LINES;
            if ((pass + 1) * AT_ONCE > T.tokens && pass * AT_ONCE + threadIdx.x / 8 >= T.tokens) continue;
            u8* to = stage + place(threadIdx.x / 8, line, threadIdx.x % 8) + pass * AT_ONCE * PITCH;
            const uint4* from = x + (starts[pass] + step * (T.depth() / 8)) + line * 8;
            if constexpr (COLS % T.depth() == 0) copy_async(to, from);
            else copy_async(to, from, step * T.depth() + line * 64 + threadIdx.x % 8 * 8 < COLS);
        }
    }

    // This lane's `eighth` 8 columns of its token among the n-th eight.
    DEVICE uint4 load(u32 step, int eighth, int n) const {
        u32 t = threadIdx.x % 4, at = place(lane_index() / 4, 2 * slice_index<T>() + t / 2, t % 2 * 4);
        return *(const uint4*)(ring + ((step % T.stages * STAGE + at) ^ eighth * 16) + n * 8 * PITCH);
    }
};

// The tile's rows of a ROWS × COLS matrix in format W, and their sums. Each quad has OWN of them.
template <Tile T, class W, int ROWS, int COLS, int OWN> struct Weights {
    static_assert(OWN % 2 == 0 && COLS % (W::IS_FLOAT ? 8 : W::VALUES) == 0);
    static constexpr int HEIGHT = T.quads() * OWN, ROW_BYTES = W::bytes(COLS);
    // Rows are copied by spans of whole blocks, which may serve two steps.
    static constexpr int PERIOD = ceil_div(W::VALUES, T.depth()), SPAN = W::bytes(PERIOD * T.depth());
    static constexpr int ALIGN = (ROW_BYTES | SPAN | 16) & -(ROW_BYTES | SPAN | 16);
    // An odd pitch spreads rows over the banks. Aligning to 32 bytes instead was up to 16% slower on an H100.
    static constexpr int CHUNKS = ceil_div(SPAN + 16 - ALIGN, 16), PITCH = (CHUNKS | 1) * 16;
    static constexpr int BUFFERS = ceil_div(T.stages - 1, PERIOD) + 1, BYTES = BUFFERS * HEIGHT * PITCH;
    static constexpr bool RAGGED = COLS % (PERIOD * T.depth()) != 0;

    u8* ring;
    const u8* matrix;
    int first_row;
    // Rows 2m and 2m + 1 are the upper and the lower half of matrix instruction m.
    float sums[OWN / 2][T.tokens / 8][4] = {};
    u32 codes[OWN][8], scales[OWN][2], offsets[OWN][2], operands[2][OWN / 2][4];

    DEVICE Weights(u8* ring, const u8* all, int index)
        : ring(ring), matrix(all + (u64)index * HEIGHT * ROW_BYTES), first_row(index * HEIGHT) {}

    DEVICE int row() const { return first_row + quad_index<T>() * OWN; }
    // The result of this lane's i-th row for token 8n + 2t + e.
    DEVICE float result(int i, int n, int e) const { return sums[i / 2][n][i % 2 * 2 + e]; }

    // Where a span starts in its first chunk.
    static DEVICE u32 skew(u32 row, u32 span) { return (row * ROW_BYTES + span * SPAN) % 16; }
    DEVICE u8* staged(u32 span, u32 quad, int i) const {
        return ring + (span % BUFFERS * HEIGHT + quad) * PITCH + i * T.quads() * PITCH;
    }
    // The groups of floats would all start in one bank, so their eighths are shuffled.
    static DEVICE u32 shuffled(u32 eighth) { return eighth ^ (eighth / 4 & (W::BYTES == 4 ? 3 : 2)); }

    DEVICE void fetch(u32 step) const {
        // A thread always has the same chunk of a row, so that its addresses differ by constants.
        constexpr int AT_ONCE = T.threads() / CHUNKS;
        const u32 span = step / PERIOD, quad = threadIdx.x / CHUNKS, chunk = threadIdx.x % CHUNKS;
        if (step % PERIOD != 0 || quad >= AT_ONCE) return;
        u32 place = chunk;
        if constexpr (W::IS_FLOAT) place = shuffled(chunk / (W::BYTES / 2)) * (W::BYTES / 2) + chunk % (W::BYTES / 2);
        const u8* from = matrix + (quad * OWN * ROW_BYTES + chunk * 16 + span * SPAN);
        u8* to = staged(span, quad, 0) + place * 16;
        UNROLL for (int first = 0; first < T.quads(); first += AT_ONCE) {
            if (first + AT_ONCE > T.quads() && first + quad >= T.quads()) break;
            UNROLL for (int i = 0; i < OWN; i++) {
                const int row = (first + quad) * OWN + i, back = skew(row, span);
                const u8* source = from - back + (first * OWN + i) * ROW_BYTES;
                u8* target = to + (i * T.quads() + first) * PITCH;
                const bool inside = first_row + row < ROWS && (int)(span * SPAN + chunk * 16) - back < ROW_BYTES;
                if constexpr (ROWS % HEIGHT == 0 && !RAGGED && CHUNKS * 16 <= SPAN + 16) copy_async(target, source);
                else copy_async(target, source, inside);
            }
        }
    }

    // This lane's group, counted from its span's start.
    static DEVICE u32 group_index(u32 step) {
        return (step % PERIOD * T.slices + slice_index<T>()) * 4 + threadIdx.x % 4;
    }

    DEVICE void decode(u32 step) {
        if constexpr (!W::IS_FLOAT) {
            const u32 span = step / PERIOD, quad = quad_index<T>(), g = group_index(step);
            // What lies past a row's end may read as NaN, which the zeros on the other side would not cancel.
            const bool inside = !RAGGED || step * T.depth() + g * 32 < COLS;
            UNROLL for (int i = 0; i < OWN; i++) {
                Group group = W::decode(staged(span, quad, i) + skew(quad * OWN + i, span), g);
                UNROLL for (int j = 0; j < 8; j++) codes[i][j] = W::HAS_MIN ? group.q[j] : group.q[j] ^ bits::SIGNS;
                UNROLL for (int h = 0; h < 1 + W::HAS_HALVES; h++) {
                    scales[i][h] = inside ? pack_halves(group.scale[h], group.scale[h]) : 0;
                    offsets[i][h] = inside ? pack_halves(-group.min[h], -group.min[h]) : 0;
                }
            }
        }
    }

    // The `eighth` 8 values of the decoded group of row i, as pairs of halves.
    DEVICE bits::Words<4> halves(u32 step, int eighth, int i) const {
        bits::Words<4> out;
        if constexpr (W::IS_FLOAT) {
            out = W::halves(staged(step, quad_index<T>(), i), shuffled(group_index(step) * 4 + eighth));
        } else {
            const int h = W::HAS_HALVES ? eighth / 2 : 0;
            UNROLL for (int j = 0; j < 4; j++) {
                // A byte under 0x64 is 1024 + that byte as a half. Signed codes were raised by 128.
                u32 raised = byte_perm(codes[i][2 * eighth + j / 2], 0x64646464, j % 2 ? 0x4342 : 0x4140);
                u32 q = half2_sub(raised, W::HAS_MIN ? 0x64006400 : 0x64806480);
                out.w[j] = W::HAS_MIN ? half2_fma(q, scales[i][h], offsets[i][h]) : half2_mul(q, scales[i][h]);
            }
        }
        return out;
    }

    DEVICE void convert(u32 step, int eighth) {
        UNROLL for (int i = 0; i < OWN; i++) {
            bits::Words<4> pairs = halves(step, eighth, i);
            UNROLL for (int j = 0; j < 4; j++) operands[j / 2][i / 2][j % 2 * 2 + i % 2] = pairs[j];
        }
    }

    DEVICE void accumulate(int n, int half, u32 b0, u32 b1) {
        UNROLL for (int m = 0; m < OWN / 2; m++) mma(sums[m][n], operands[half][m], b0, b1);
    }

    DEVICE void accumulate_pair(int n, int half, const u32 (&b)[4]) {
        UNROLL for (int m = 0; m < OWN / 2; m++) mma_pair(sums[m][n], sums[m][n + 1], operands[half][m], b);
    }

    DEVICE void rearrange() {
        UNROLL for (auto& rows : sums) UNROLL for (int n = 0; n < T.tokens / 8; n += 2) rearrange_pair(rows[n], rows[n + 1]);
    }

    // Leaves the sums of all slices in the first, added in a fixed order.
    DEVICE void join_slices() {
        constexpr int COUNT = OWN * T.tokens / 4, STRIDE = T.warps * WARP;
        static_assert((T.slices - 1) * COUNT * STRIDE * 4 <= T.shared);
        float* spare = dynamic_shared<float>() + threadIdx.x % STRIDE;
        auto sum = [&](int i) -> float& { return sums[i / (T.tokens / 2)][i / 4 % (T.tokens / 8)][i % 4]; };
        __syncthreads();
        if (slice_index<T>() > 0) {
            UNROLL for (int i = 0; i < COUNT; i++) spare[((slice_index<T>() - 1) * COUNT + i) * STRIDE] = sum(i);
        }
        __syncthreads();
        if (slice_index<T>() == 0) {
            UNROLL for (int i = 0; i < (T.slices - 1) * COUNT; i++) sum(i % COUNT) += spare[i * STRIDE];
        }
    }
};

// Multiplies each of `weights` with `x`. Returns whether this thread holds results.
template <Tile T, int COLS, class... Ws> DEVICE bool multiply(const Activations<T, COLS>& x, Ws&... weights) {
    static_assert((Activations<T, COLS>::BYTES + ... + Ws::BYTES) <= T.shared);
    constexpr int STEPS = ceil_div(COLS, T.depth()), AHEAD = T.stages - 1;
    auto fetch = [&](u32 step) {
        // Weights go first, as they have the longer way.
        if (step < STEPS) (weights.fetch(step), ...), x.fetch(step);
        copy_commit();
    };

    NO_UNROLL for (u32 step = 0; step != AHEAD; step++) fetch(step);
    NO_UNROLL for (u32 step = 0; step < STEPS; step++) {
        if constexpr (AHEAD == 0) __syncthreads(), fetch(step);
        copy_wait<(AHEAD > 0 ? AHEAD - 1 : 0)>();
        __syncthreads();
        (weights.decode(step), ...);
        UNROLL for (int eighth = 0; eighth < 4; eighth++) {
            // Any earlier, the copies hold up the loads that start the matrix units: 5 to 9% slower on an H100.
            if (AHEAD > 0 && eighth == 1) fetch(step + AHEAD);
            (weights.convert(step, eighth), ...);
            UNROLL for (int n = 0; n < T.tokens / 8; n += 1 + T.pairs()) {
                uint4 b = x.load(step, eighth, n);
                if constexpr (T.pairs()) {
                    uint4 next = x.load(step, eighth, n + 1);
                    (weights.accumulate_pair(n, 0, {b.x, b.y, next.x, next.y}), ...);
                    (weights.accumulate_pair(n, 1, {b.z, b.w, next.z, next.w}), ...);
                } else {
                    (weights.accumulate(n, 0, b.x, b.y), ...);
                    (weights.accumulate(n, 1, b.z, b.w), ...);
                }
            }
        }
    }
    if constexpr (T.pairs()) (weights.rearrange(), ...);
    if constexpr (T.slices > 1) (weights.join_slices(), ...);
    return slice_index<T>() == 0;
}

// Calls `use(token in the tile, n, e)` for each token that this lane has results for.
template <Tile T, class Use> DEVICE void for_own_tokens(Use use) {
    UNROLL for (int i = 0; i < T.tokens / 4; i++) use(i / 2 * 8 + (int)threadIdx.x % 4 * 2 + i % 2, i / 2, i % 2);
}
