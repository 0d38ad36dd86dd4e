// Streams a matrix's rows past those of a few tokens, at the speed of memory.
//
// A block takes consecutive rows of the matrix and cuts them into tasks of about 2 KB: a chunk of one long row, or several
// short ones. Each warp streams its tasks' raw bytes through a ring of its own in shared memory, so all global loads are
// 16 bytes wide whatever the format, and the first of them are under way before the kernel waits for its input.
//
// A Tile has these constants; src/matvec.rs chooses them.
//   Format, K        of the matrix
//   ROWS, WARPS      rows for a block, and the warps that share them
//   LANES, PER_LANE  in a task, LANES lanes share a row, and each takes PER_LANE units of it
//   CHUNKS           tasks in a row
//   STAGES, STAGE    a warp's ring: its stages, and the bytes in each
//   ALIGNED          whether every task starts at a multiple of 16 bytes
//   STAGED           whether a product may keep its input in shared memory
//   PACED            whether its first copies have time, as they overlap the kernels before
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

// At most Tile::ROWS consecutive rows of a matrix.
struct Rows {
    const u8* weights;
    u32 count;
};

// hipRTC chooses between whole structs by their addresses, which keeps them on the stack.
DEVICE Rows either(bool first, Rows a, Rows b) { return {first ? a.weights : b.weights, first ? a.count : b.count}; }

// One warp's share of the products of some `Rows` with some tokens. With CHAINS, its ring goes on into the `next` ones.
template <class Tile, bool CHAINS = false> struct Stream {
    using F = typename Tile::Format;
    using In = InputOf<Tile>;
    static constexpr u32 LANES = Tile::LANES, CHUNKS = Tile::CHUNKS, WARPS = Tile::WARPS, STAGES = Tile::STAGES;
    static constexpr u32 ROW_BYTES = F::bytes(Tile::K), TASK_ROWS = WARP / LANES, CHUNK_UNITS = LANES * Tile::PER_LANE;
    static constexpr u32 TASK_BYTES = CHUNKS == 1 ? TASK_ROWS * ROW_BYTES : F::bytes(CHUNK_UNITS * In::UNIT);
    static constexpr u32 RINGS = WARPS * STAGES * Tile::STAGE, PARTIALS = CHUNKS * Tile::ROWS; // The latter for each token
    static constexpr u32 TURNS = ceil_div(ceil_div(Tile::ROWS, TASK_ROWS) * CHUNKS, WARPS);
    // Whether a warp's tasks are all the same chunk of their rows, so that its part of the input can stay in registers.
    static constexpr bool SAME_CHUNK = WARPS % CHUNKS == 0;
    static_assert(CHUNKS == ceil_div(In::UNITS, CHUNK_UNITS) && (CHUNKS == 1 || TASK_ROWS == 1) && STAGES <= TURNS);
    static_assert(Tile::STAGE >= TASK_BYTES + (Tile::ALIGNED ? 0 : 15) && Tile::STAGE % 16 == 0);

    u8* rings;
    float* partials;
    u32 warp;
    Rows own, next;
    u32 index; // The stage of the next task

    static DEVICE u32 row_of(u32 task) { return task / CHUNKS * TASK_ROWS; }
    static DEVICE u32 offset_of(u32 task) { return row_of(task) * ROW_BYTES + task % CHUNKS * TASK_BYTES; }
    static DEVICE u32 skew_of(Rows rows, u32 task) {
        return Tile::ALIGNED ? 0 : ((u32)(u64)rows.weights + offset_of(task)) % 16;
    }
    DEVICE u8* stage(u32 index) const { return rings + (warp * STAGES + index) * Tile::STAGE; }

    // A row's short last chunk takes the start of the next row along, which nothing reads. PACED copies keep about 16 KB of
    // a block's under way, since the running kernel's loads would wait behind any more.
    template <bool PACED = false> DEVICE void request(Rows rows, u32 task, u32 index) const {
        const int first = lane_index() * 16 - skew_of(rows, task);
        const int left = min((int)(rows.count * ROW_BYTES - offset_of(task)), (int)TASK_BYTES) - first;
        const u8* from = rows.weights + ((int)offset_of(task) + first);
        if (row_of(task) < rows.count) {
#if HAS_ASYNC_COPY
            // Through `copy_each`, NVRTC takes up to 7 registers more.
            UNROLL for (int at = 0; at < Tile::STAGE; at += WARP * 16) {
                constexpr int PACE = ceil_div(32, WARPS) * WARP * 16;
                if (PACED && at % PACE == 0 && at + WARP * 16 <= Tile::STAGE) copy_commit(), copy_wait();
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

    DEVICE void start(Rows rows) {
        own = rows, index = 0;
        UNROLL for (u32 i = 0; i < STAGES; i++) request<Tile::PACED>(rows, warp + i * WARPS, i);
    }

    // Multiplies with the first `tokens` rows of `input`, at most T, and leaves partial sums for `result`, from its row
    // `first_sum` on. With KEEPS, the input is read once.
    template <u32 T, bool KEEPS> DEVICE void run(auto input, u32 tokens, u32 first_sum = 0) {
        static_assert(T <= LANES && (SAME_CHUNK || !KEEPS));
        const u32 lane = lane_index() % LANES, own_row = lane_index() / LANES;
        const auto place_of = [&](u32 task, u32 i) { return task % CHUNKS * CHUNK_UNITS + i * LANES + lane; };
        typename In::Unit kept[T][Tile::PER_LANE];
        UNROLL for (u32 i = 0; KEEPS && i < T * Tile::PER_LANE; i++) {
            kept[i % T][i / T] = input.read(min(i % T, tokens - 1), min(place_of(warp, i / T), In::UNITS - 1));
        }

        NO_UNROLL for (u32 task = warp; CHAINS ? task < TURNS * WARPS : row_of(task) < own.count; task += WARPS) {
            copy_wait<STAGES - 1>();
            __syncwarp();
            const u8* row = (const u8*)__builtin_assume_aligned(stage(index), 16) + skew_of(own, task) + own_row * ROW_BYTES;
            const bool valid = (TASK_ROWS == 1 && !CHAINS) || row_of(task) + own_row < own.count;
            float sums[T] = {};
            UNROLL for (u32 i = 0; i < Tile::PER_LANE; i++) {
                const u32 place = place_of(task, i);
                if (!valid || (In::UNITS % CHUNK_UNITS && place >= In::UNITS)) continue;
                const auto w = In::decode(row, i * LANES + lane, place);
                UNROLL for (u32 t = 0; t < T; t++) {
                    if constexpr (KEEPS) sums[t] = In::dot(w, kept[t][i], place, sums[t]);
                    else if (t == 0 || t < tokens) sums[t] = In::dot(w, input.read(t, place), place, sums[t]);
                }
            }
            __syncwarp();
            const u32 ahead = task + STAGES * WARPS;
            if constexpr (CHAINS) request(either(ahead < TURNS * WARPS, own, next), ahead % (TURNS * WARPS), index);
            else if constexpr (TURNS > STAGES) request(own, ahead, index);
            else copy_commit();
            index = index + 1 == STAGES ? 0 : index + 1;

            // Each exchange halves the sums that a lane carries. The order of additions is the same for every T.
            UNROLL for (u32 carried = T / 2; carried > 0; carried /= 2) {
                const u32 mask = LANES * carried / T;
                UNROLL for (u32 t = 0; t < carried; t++) {
                    const float low = sums[t], high = sums[t + carried];
                    sums[t] = (lane & mask ? high : low) + shuffle_xor(lane & mask ? low : high, mask);
                }
            }
            const float sum = warp_sum<LANES / T>(sums[0]);
            const u32 token = first_sum + lane / (LANES / T), at = task % CHUNKS * Tile::ROWS + row_of(task) + own_row;
            if (valid && lane % (LANES / T) == 0) partials[token * PARTIALS + at] = sum;
        }
        own = next;
    }

    // The same for each token whose bit is set, of MOST, and then on into the rows that `follow`. Token t has row row_for(t)
    // of `input` and of the results. There is seldom more than one, and the others find the weights in the cache.
    template <u32 MOST, class Index> DEVICE void run_each(In input, u32 tokens, Rows follow, Index row_for) {
        NO_UNROLL do {
            const u32 at = row_for(MOST == 1 ? 0 : __ffs(tokens) - 1);
            tokens = MOST == 1 ? 0 : tokens & (tokens - 1);
            next = either(tokens, own, follow);
            run<1, SAME_CHUNK>(input.from(at), 1, at);
        } while (tokens);
    }

    // The product of a row with a token, once all warps have run.
    static DEVICE float result(const float* partials, u32 token, u32 row) {
        float sum = 0.f;
        UNROLL for (u32 chunk = 0; chunk < CHUNKS; chunk++) sum += partials[(token * CHUNKS + chunk) * Tile::ROWS + row];
        return sum;
    }
};
