// Products of a matrix with the rows of a few tokens, at the speed of memory.
//
// A block takes consecutive rows of the matrix and cuts them into tasks of about 2 KB: a chunk of one long row, or several
// short ones. Each warp streams its tasks' raw bytes through a ring of its own in shared memory, so all global loads are
// 16 bytes wide whatever the format, and the first of them are under way before the kernel waits for its input. Every
// block computes that input for itself.
//
// A Tile has these constants; src/matvec.rs chooses them.
//   Format, K        of the matrix
//   ROWS, WARPS      rows for a block, and the warps that share them
//   LANES, PER_LANE  in a task, LANES lanes share a row, and each takes PER_LANE units of it
//   CHUNKS           tasks in a row
//   STAGES, STAGE    a warp's ring: its stages, and the bytes in each
//   ALIGNED          whether every task starts at a multiple of 16 bytes
//   STAGED           whether a `Product` keeps its input in shared memory
#pragma once
#include "matvec_input.cuh"

// Hands out the launch's dynamic shared memory, whose size the host has worked out in the same way.
struct Shared {
    u8* next = dynamic_shared();

    template <class T = u8> DEVICE T* take(u32 count) {
        T* taken = (T*)next;
        next += (count * sizeof(T) + 15) / 16 * 16;
        return taken;
    }
};

// One warp's share of the products of at most Tile::ROWS rows with T tokens.
template <class Tile, u32 T> struct Stream {
    using F = typename Tile::Format;
    using Any = Input<F, Tile::K, 1>;
    static constexpr u32 LANES = Tile::LANES, CHUNKS = Tile::CHUNKS, WARPS = Tile::WARPS, STAGES = Tile::STAGES;
    static constexpr u32 ROW_BYTES = F::bytes(Tile::K), TASK_ROWS = WARP / LANES, CHUNK_UNITS = LANES * Tile::PER_LANE;
    static constexpr u32 TASK_BYTES = CHUNKS == 1 ? TASK_ROWS * ROW_BYTES : F::bytes(CHUNK_UNITS * Any::UNIT);
    static constexpr u32 RINGS = WARPS * STAGES * Tile::STAGE, PARTIALS = T * CHUNKS * Tile::ROWS;
    static constexpr bool REFILLS = ceil_div(Tile::ROWS, TASK_ROWS) * CHUNKS > STAGES * WARPS;
    static_assert(CHUNKS == ceil_div(Any::UNITS, CHUNK_UNITS) && (CHUNKS == 1 || TASK_ROWS == 1) && T <= LANES);
    static_assert(Tile::STAGE >= TASK_BYTES + (Tile::ALIGNED ? 0 : 15) && Tile::STAGE % 16 == 0);

    u8* rings;
    float* partials;
    u32 warp;
    const u8* weights;
    u32 rows; // 0 for no work

    static DEVICE u32 row_of(u32 task) { return task / CHUNKS * TASK_ROWS; }
    static DEVICE u32 offset_of(u32 task) { return row_of(task) * ROW_BYTES + task % CHUNKS * TASK_BYTES; }
    DEVICE u32 skew_of(u32 task) const { return Tile::ALIGNED ? 0 : ((u32)(u64)weights + offset_of(task)) % 16; }
    DEVICE u8* stage(u32 index) const { return rings + (warp * STAGES + index) * Tile::STAGE; }

    // A row's short last chunk takes the start of the next row along, which nothing reads.
    DEVICE void request(u32 task, u32 index) const {
        const int own = lane_index() * 16 - skew_of(task), left = min((int)(rows * ROW_BYTES - offset_of(task)), (int)TASK_BYTES) - own;
        const u8* from = weights + ((int)offset_of(task) + own);
        if (row_of(task) < rows) {
#if HAS_ASYNC_COPY
            // Through `copy_each`, NVRTC takes up to 7 registers more.
            UNROLL for (int at = 0; at < Tile::STAGE; at += WARP * 16) {
                if (at < left) copy_async(stage(index) + lane_index() * 16 + at, from + at);
            }
#else
            copy_each<Tile::STAGE, WARP * 16>([&](int at, auto copy) {
                if (at < left) copy(stage(index) + lane_index() * 16 + at, from + at);
            });
#endif
        }
        copy_commit();
    }

    DEVICE void start() const {
        UNROLL for (u32 index = 0; index < STAGES; index++) request(warp + index * WARPS, index);
    }

    // Multiplies with `tokens` rows of `input`, from row `first` on, and leaves partial sums for `result`. ARRIVED says
    // that the rings hold all rows already, so that copies under way are another stream's.
    template <bool ARRIVED = false, class In> DEVICE void run(In input, u32 first, u32 tokens) const {
        // Where a warp's tasks are all the same chunk of their rows, one token's values stay in registers.
        constexpr bool KEEPS = T == 1 && WARPS % CHUNKS == 0, RAGGED = Any::UNITS % CHUNK_UNITS;
        const u32 lane = lane_index() % LANES, own_row = lane_index() / LANES;
        const auto place_of = [&](u32 task, u32 i) { return task % CHUNKS * CHUNK_UNITS + i * LANES + lane; };
        typename In::Unit kept[Tile::PER_LANE];
        UNROLL for (u32 i = 0; KEEPS && i < Tile::PER_LANE; i++) kept[i] = input.read(first, min(place_of(warp, i), Any::UNITS - 1));

        NO_UNROLL for (u32 task = warp, index = 0; row_of(task) < rows; task += WARPS, index = index + 1 == STAGES ? 0 : index + 1) {
            if constexpr (!ARRIVED) copy_wait<STAGES - 1>();
            __syncwarp();
            const u8* row = (const u8*)__builtin_assume_aligned(stage(index), 16) + skew_of(task) + own_row * ROW_BYTES;
            const bool valid = TASK_ROWS == 1 || row_of(task) + own_row < rows;
            float sums[T] = {};
            UNROLL for (u32 i = 0; i < Tile::PER_LANE; i++) {
                const u32 place = place_of(task, i);
                if (!valid || (RAGGED && place >= Any::UNITS)) continue;
                const auto w = In::decode(row, i * LANES + lane, place);
                UNROLL for (u32 t = 0; t < T; t++) {
                    if (t == 0 || t < tokens) sums[t] = In::dot(w, KEEPS ? kept[i] : input.read(first + t, place), place, sums[t]);
                }
            }
            __syncwarp();
            if constexpr (REFILLS) request(task + STAGES * WARPS, index);
            else if constexpr (!ARRIVED) copy_commit();

            // Each exchange halves the sums that a lane carries. The order of additions is the same for every T.
            UNROLL for (u32 carried = T / 2; carried > 0; carried /= 2) {
                const u32 mask = LANES * carried / T;
                UNROLL for (u32 t = 0; t < carried; t++) {
                    const float low = sums[t], high = sums[t + carried];
                    sums[t] = (lane & mask ? high : low) + shuffle_xor(lane & mask ? low : high, mask);
                }
            }
            const float sum = warp_sum<LANES / T>(sums[0]);
            if (valid && lane % (LANES / T) == 0) {
                partials[(lane / (LANES / T) * CHUNKS + task % CHUNKS) * Tile::ROWS + row_of(task) + own_row] = sum;
            }
        }
    }

    // The product of a row with a token, once all warps have run.
    static DEVICE float result(const float* partials, u32 token, u32 row) {
        float sum = 0.f;
        UNROLL for (u32 chunk = 0; chunk < CHUNKS; chunk++) sum += partials[(token * CHUNKS + chunk) * Tile::ROWS + row];
        return sum;
    }
};

// A block's part of a product, for T tokens from blockIdx.y · T on. It begins as it is made, before `dependent_wait`.
template <class Tile, u32 THREADS, u32 T, class Row, class End> struct Product {
    using Own = Stream<Tile, T>;
    using In = Input<typename Tile::Format, Tile::K, T>;
    static constexpr bool REFILLS = Own::REFILLS;
    Row x;
    End end;
    u32 first_row, rows;
    Own stream;
    In input;
    float* inverse;

    DEVICE Product(Shared& shared, u64 matrix, int all_rows, int block, Row x, End end)
        : x(x), end(end), first_row(block * Tile::ROWS), rows(max(min((int)Tile::ROWS, all_rows - (int)first_row), 0)) {
        const u32 warp = uniform_warp_index();
        const u8* weights = (const u8*)matrix + (u64)first_row * Own::ROW_BYTES;
        stream = {shared.take(Own::RINGS), shared.take<float>(Own::PARTIALS), warp, weights, warp < Tile::WARPS ? rows : 0};
        input = {shared.take(Tile::STAGED ? In::BYTES : 0)};
        inverse = shared.take<float>(T * Row::NORMS);
        x.prefetch();
        stream.start();
        end.prefetch();
    }

    template <bool ARRIVED = false> DEVICE void finish(u32 all_tokens) {
        if (rows == 0) return;
        const u32 first = blockIdx.y * T, tokens = T == 1 ? 1 : min(T, all_tokens - first);
        if (threadIdx.x * 32 < rows) end.warm(first, first_row + threadIdx.x * 32);
        x.template prepare<THREADS>(inverse, first, tokens);
        if constexpr (Tile::STAGED) {
            fill<Tile::K, THREADS, T>(input, tokens, [&](u32 token, u32 column) { return four(x, first + token, column); });
            if (stream.rows) stream.template run<ARRIVED>(input, 0, tokens);
        } else if (stream.rows) {
            stream.template run<ARRIVED>(Unstaged<typename Tile::Format, Tile::K, Row>{{}, x}, first, tokens);
        }
        __syncthreads();
        NO_UNROLL for (u32 item = threadIdx.x; item < tokens * Tile::ROWS; item += THREADS) {
            const u32 token = T == 1 ? 0 : item / Tile::ROWS, row = item - token * Tile::ROWS;
            if (row < rows) end(first + token, first_row + row, Floats<1>{Own::result(stream.partials, token, row)});
        }
    }
};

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

// Stands in for a product where there is none.
struct Nothing {
    static constexpr bool REFILLS = false;
    template <bool ARRIVED = false> DEVICE void finish(u32) {}
};

// A kernel's whole work for one block.
template <class Tile, u32 THREADS, u32 T, class Row, class End>
DEVICE void product(u64 matrix, int all_rows, int block, u32 tokens, Row x, End end) {
    Shared shared;
    dependent_release();
    Product<Tile, THREADS, T, Row, End> own(shared, matrix, all_rows, block, x, end);
    dependent_wait();
    own.finish(tokens);
}
