// Products of a matrix with the rows of a few tokens, at the speed of memory.
//
// A block takes consecutive rows of the matrix and cuts them into tasks of about 2 KB: a part of one long row, or several
// short ones. Each warp streams its tasks' raw bytes through a ring of its own in shared memory, so all global loads are
// 16 bytes wide whatever the format, and the first of them are under way before the kernel waits for its input. Every
// block computes that input for itself, and rounds it to int8 where the weights are blocks.
#pragma once
#include "formats.cuh"
#include "row.cuh"

// T rows of K values in shared memory, in the form that format F multiplies with.
template <class F, int K, int T, bool = F::IS_FLOAT> struct Input;

template <class F, int K, int T> struct Input<F, K, T, true> {
    static constexpr int UNIT = 8, BYTES = T * K * 4;
    u8* base;

    DEVICE void put(int token, int column, Floats<4> v, bool valid) const {
        if (valid) ((Floats<4>*)base)[(token * 2 + column / 4 % 2) * (K / 8) + column / 8] = v;
    }

    DEVICE float dot(const Eight& w, int token, int unit, float sum) const {
        UNROLL for (int half = 0; half < 2; half++) {
            Floats<4> x = ((const Floats<4>*)base)[(token * 2 + half) * (K / 8) + unit];
            UNROLL for (int i = 0; i < 4; i++) sum = fmaf(w.x[4 * half + i], x.x[i], sum);
        }
        return sum;
    }
};

// The halves of the groups lie apart, so that neighbouring lanes read neighbouring 16 bytes.
template <class F, int K, int T> struct Input<F, K, T, false> {
    static constexpr int UNIT = 32, GROUPS = K / 32, BYTES = T * GROUPS * 44;
    u8* base;

    DEVICE float2* sums() const { return (float2*)(base + T * K); }
    DEVICE float* scales() const { return (float*)(base + T * GROUPS * 40); }

    // By whole warps, with eight neighbouring lanes on each group.
    DEVICE void put(int token, int column, Floats<4> v, bool valid) const {
        // Compared as integers, a NaN wins and so reaches the result.
        u32 largest = 0, packed = 0;
        UNROLL for (int i = 0; i < 4; i++) largest = max(largest, __float_as_uint(v.x[i]) & 0x7fffffff);
        const float scale = __uint_as_float(warp_max<8>(largest)) * (1.f / 127);
        const float inverse = scale > 1e-30f ? fast_reciprocal(scale) : 0.f;
        // Adding 1.5 · 2²³ leaves the rounded value in the low byte.
        UNROLL for (int i = 0; i < 4; i++) packed |= (__float_as_uint(fmaf(v.x[i], inverse, 12582912.f)) & 255) << 8 * i;
        float sum = 0.f;
        if constexpr (F::HAS_MIN) sum = scale * warp_sum<F::HAS_HALVES ? 4 : 8>(dp4a(packed, 0x01010101, 0));
        if (!valid) return;
        const int group = column / 32, half = column / 16 % 2;
        ((u32*)base)[((token * 2 + half) * GROUPS + group) * 4 + column / 4 % 4] = packed;
        if (F::HAS_MIN && column % 16 == 0) ((float*)&sums()[token * GROUPS + group])[half] = sum;
        if (column % 32 == 0) scales()[token * GROUPS + group] = scale;
    }

    DEVICE float dot(const Group& w, int token, int group, float sum) const {
        int dots[2];
        UNROLL for (int half = 0; half < 2; half++) {
            const uint4 x = ((const uint4*)base)[(token * 2 + half) * GROUPS + group];
            const int* q = w.q + 4 * half;
            dots[half] = dp4a(q[3], x.w, dp4a(q[2], x.z, dp4a(q[1], x.y, dp4a(q[0], x.x, 0))));
        }
        const float both = F::HAS_HALVES ? fmaf(w.scale[0], dots[0], w.scale[1] * dots[1]) : w.scale[0] * (dots[0] + dots[1]);
        sum = fmaf(both, scales()[token * GROUPS + group], sum);
        if constexpr (F::HAS_MIN) {
            const float2 x = sums()[token * GROUPS + group];
            sum = fmaf(-w.min[0], x.x, sum);
            if constexpr (F::HAS_HALVES) sum = fmaf(-w.min[1], x.y, sum);
        }
        return sum;
    }
};

// Fills `input` with values(token, column) for `tokens` rows of K, by a block of THREADS.
template <int K, int THREADS, class In, class Values> DEVICE void fill(In input, int tokens, Values values) {
    constexpr int BATCH = 2;
    const int all = tokens * (K / 4);
    for (int base = warp_index() * WARP; base < all; base += BATCH * THREADS) {
        Floats<4> v[BATCH];
        UNROLL for (int i = 0; i < BATCH; i++) {
            const int item = min(base + i * THREADS + lane_index(), all - 1);
            if (base + i * THREADS < all) v[i] = values(item / (K / 4), item % (K / 4) * 4);
        }
        UNROLL for (int i = 0; i < BATCH; i++) {
            const int item = base + i * THREADS + lane_index();
            if (base + i * THREADS < all) input.put(item / (K / 4), item % (K / 4) * 4, v[i], item < all);
        }
    }
    __syncthreads();
}

// One warp's stream through PIECES runs of at most Tile::ROWS rows each. `source(piece)` gives a run's first byte, or
// null to skip it. Tile has these constants:
//   Format, K        of the matrix
//   ROWS             rows in a piece
//   LANES, PER_LANE  in a task, LANES lanes share a row, and each decodes PER_LANE units of it
//   CHUNKS           tasks in a row
//   STAGES, STAGE    a warp's ring: its stages, and the bytes in each
template <class Tile, int WARPS, int PIECES, class Source> struct Stream {
    using F = typename Tile::Format;
    static constexpr int UNIT = Input<F, Tile::K, 1>::UNIT, ROW_BYTES = F::bytes(Tile::K);
    static constexpr int TASK_ROWS = WARP / Tile::LANES, CHUNK_UNITS = Tile::LANES * Tile::PER_LANE;
    static constexpr int PIECE_TASKS = ceil_div(Tile::ROWS, TASK_ROWS) * Tile::CHUNKS;
    static_assert(Tile::CHUNKS == ceil_div(Tile::K / UNIT, CHUNK_UNITS) && (Tile::CHUNKS == 1 || TASK_ROWS == 1));
    static_assert(Tile::STAGE >= F::bytes(WARP * Tile::PER_LANE * UNIT) + 16 && Tile::STAGE % 16 == 0);

    u8* ring;
    int warp, rows;
    Source source;

    struct Task {
        const u8* from;
        int piece, row, chunk;
    };

    DEVICE Task task(int index) const {
        const int piece = PIECES == 1 ? 0 : index / PIECE_TASKS, rest = index - piece * PIECE_TASKS;
        const int row = rest / Tile::CHUNKS * TASK_ROWS, chunk = rest % Tile::CHUNKS;
        const u8* first = piece < PIECES && row < rows ? source(piece) : nullptr;
        return {first ? first + row * ROW_BYTES + chunk * F::bytes(CHUNK_UNITS * UNIT) : nullptr, piece, row, chunk};
    }

    DEVICE void request(int index, int stage) const {
        if (const Task next = task(index); next.from) {
            constexpr int CHUNK_BYTES = F::bytes(CHUNK_UNITS * UNIT);
            const int skew = (u64)next.from % 16;
            const int bytes = Tile::CHUNKS == 1 ? min(TASK_ROWS, rows - next.row) * ROW_BYTES
                                                : min(CHUNK_BYTES, ROW_BYTES - next.chunk * CHUNK_BYTES);
            const u8* from = next.from - skew + lane_index() * 16;
            u8* to = ring + stage * Tile::STAGE + lane_index() * 16;
            UNROLL for (int at = 0; at < Tile::STAGE; at += WARP * 16) {
                if (at + lane_index() * 16 < skew + bytes) copy_async(to + at, from + at);
            }
        }
        copy_commit();
    }

    DEVICE void start() const {
        UNROLL for (int stage = 0; stage < Tile::STAGES; stage++) request(warp + stage * WARPS, stage);
    }

    // Multiplies piece p with T rows of `input`, from row p · T on. Leaves partial sums for `result`.
    template <int T, class In> DEVICE void run(In input, int tokens, float* partials) const {
        static_assert(T <= Tile::LANES);
        const int lane = lane_index() % Tile::LANES, own_row = lane_index() / Tile::LANES;
        int stage = 0;
        NO_UNROLL for (int index = warp; index < PIECES * PIECE_TASKS; index += WARPS) {
            copy_wait<Tile::STAGES - 1>();
            __syncwarp();
            if (const Task now = task(index); now.from) {
                const u8* weights = ring + stage * Tile::STAGE + (u32)(u64)now.from % 16 + own_row * ROW_BYTES;
                const bool valid = TASK_ROWS == 1 || now.row + own_row < rows;
                float sums[T] = {};
                UNROLL for (int i = 0; i < Tile::PER_LANE; i++) {
                    const int unit = i * Tile::LANES + lane, place = now.chunk * CHUNK_UNITS + unit;
                    if (!valid || (Tile::K / UNIT % CHUNK_UNITS && place >= Tile::K / UNIT)) continue;
                    const auto w = F::decode(weights, unit);
                    UNROLL for (int t = 0; t < T; t++) {
                        if (t == 0 || t < tokens) sums[t] = input.dot(w, now.piece * T + t, place, sums[t]);
                    }
                }
                // Each exchange halves the sums that a lane carries. The order of additions is the same for every T.
                UNROLL for (int kept = T / 2; kept > 0; kept /= 2) {
                    const int mask = Tile::LANES * kept / T;
                    UNROLL for (int t = 0; t < kept; t++) {
                        const float low = sums[t], high = sums[t + kept];
                        sums[t] = (lane & mask ? high : low) + shuffle_xor(lane & mask ? low : high, mask);
                    }
                }
                const float sum = warp_sum<Tile::LANES / T>(sums[0]);
                if (valid && lane % (Tile::LANES / T) == 0) {
                    const int token = now.piece * T + lane / (Tile::LANES / T);
                    partials[(token * Tile::CHUNKS + now.chunk) * Tile::ROWS + now.row + own_row] = sum;
                }
            }
            __syncwarp();
            request(index + Tile::STAGES * WARPS, stage);
            stage = stage + 1 == Tile::STAGES ? 0 : stage + 1;
        }
    }
};

// Takes this warp's ring from `rings`, which holds one for each of WARPS warps.
template <class Tile, int WARPS, int PIECES = 1, class Source> DEVICE auto stream_of(u8* rings, int rows, Source source) {
    const int warp = warp_index() % WARPS;
    return Stream<Tile, WARPS, PIECES, Source>{rings + warp * Tile::STAGES * Tile::STAGE, warp, rows, source};
}

// The product of a row of the block with a row of the input, once all warps have run.
template <class Tile> DEVICE float result(const float* partials, int token, int row) {
    float sum = 0.f;
    UNROLL for (int chunk = 0; chunk < Tile::CHUNKS; chunk++) sum += partials[(token * Tile::CHUNKS + chunk) * Tile::ROWS + row];
    return sum;
}

// Asks for all of some bytes to be brought to L2, by the whole block. Where kernels overlap, memory so stays busy while
// this one waits for its input.
DEVICE void prefetch_ahead(const u8* from, int bytes) {
    constexpr int PIECE = 2048;
    const u8* first = from - (u64)from % 16;
    for (int at = threadIdx.x * PIECE; at < bytes; at += blockDim.x * PIECE) prefetch_l2(first + at, min(PIECE, bytes - at) & -16);
}

// Hands out the launch's dynamic shared memory, whose size the host has worked out in the same way.
struct Shared {
    u8* next = dynamic_shared();

    template <class T = u8> DEVICE T* take(int count) {
        T* taken = (T*)next;
        next += ceil_div(count * sizeof(T), 16) * 16;
        return taken;
    }
};

// Rows block · Tile::ROWS.. of a matrix with ALL_ROWS, for T tokens from blockIdx.y · T on.
template <class Tile, int WARPS, int T, int ALL_ROWS, class Row, class End>
DEVICE void product(u64 matrix, int block, int all_tokens, Row x, End end) {
    using In = Input<typename Tile::Format, Tile::K, T>;
    constexpr int ROW_BYTES = Tile::Format::bytes(Tile::K);
    const int first_row = block * Tile::ROWS, rows = min(Tile::ROWS, ALL_ROWS - first_row);
    const int first = blockIdx.y * T, tokens = T == 1 ? 1 : min(T, all_tokens - first);
    const u8* weights = (const u8*)matrix + (i64)first_row * ROW_BYTES;
    Shared shared;
    const auto stream = stream_of<Tile, WARPS>(shared.take(WARPS * Tile::STAGES * Tile::STAGE), rows, [=](int) { return weights; });
    const In input{shared.take(In::BYTES)};
    float* partials = shared.take<float>(T * Tile::CHUNKS * Tile::ROWS);

    dependent_release();
    x.prefetch();
    end.prefetch();
    stream.start();
    if constexpr (Tile::PREFETCH) prefetch_ahead(weights, rows * ROW_BYTES);
    dependent_wait();

    x.prepare(shared.take<float>(T * Row::NORMS), first, tokens);
    fill<Tile::K, WARPS * WARP>(input, tokens, [&](int token, int column) { return four(x, first + token, column); });
    stream.template run<T>(input, tokens, partials);
    __syncthreads();
    for (int item = threadIdx.x; item < tokens * Tile::ROWS; item += WARPS * WARP) {
        const int token = item / Tile::ROWS, row = item % Tile::ROWS;
        if (row < rows) end(first + token, first_row + row, Floats<1>{result<Tile>(partials, token, row)});
    }
}
