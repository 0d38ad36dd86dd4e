// Causal softmax attention over pages of f16 keys and values, tiled as in FlashAttention-2, for reading and writing alike.
//
// A block takes ROWS rows (attention_jobs.cuh) through its keys, KEYS at a time. Its warps form TEAMS teams of TEAM warps,
// and a team owns BANDS bands of 16 rows. Within a team, each warp scores its share of the keys and then sums its share of
// the value columns, so the weights pass through shared memory. With few rows that keeps several warps busy; with many,
// each fragment loaded from shared memory serves two bands, and that bandwidth is what limits large heads.
#pragma once
#include "attention_jobs.cuh"

// COUNT rows of SIZE halves in shared memory, placed so that ldmatrix meets no bank conflict, in one of two ways. Swizzled
// rows take no more room, but SIZE must be a power of two from 64. Otherwise they lie in eight unbroken runs with a gap
// after each, and an 8×8 matrix takes one row from each run: that changes only the order in which rows are met.
template <u32 COUNT, u32 SIZE, bool SWIZZLED> struct HalfRows {
    static constexpr u32 CHUNKS = SIZE / 8, ROW = 2 * SIZE, RUN = COUNT / 8, GAP = SWIZZLED ? 0 : 16;
    alignas(128) u8 bytes[COUNT * ROW + 8 * GAP];

    // The row that the matrices meet as their `index`-th.
    static DEVICE constexpr u32 row(u32 index) { return SWIZZLED ? index : index % 8 * RUN + index / 8; }
    // Where a row's `chunk`-th 16 bytes lie.
    static DEVICE u32 at(u32 row, u32 chunk) { return row * ROW + 16 * (SWIZZLED ? chunk ^ row % 8 : chunk + row / RUN); }

    // Loads the 16×16 square that lies `down` and `across` squares on from the one where this lane gives `offset`.
    template <bool TRANSPOSED = false> DEVICE void load(u32 (&m)[4], u32 offset, u32 down, u32 across) const {
        const u8* first = bytes + (SWIZZLED ? offset ^ across % 4 * 32 : offset);
        u32 rest = (SWIZZLED ? across / 4 * 128 : across * 32) + row(16 * down) * ROW;
        TRANSPOSED ? ldmatrix_transposed(m, first, rest) : ldmatrix(m, first, rest);
    }

    // Has THREADS threads start to copy the rows, or share `part` of `parts` of them. Those from `valid` on become zero.
    template <u32 THREADS, class Source> DEVICE void fetch(int valid, Source source, u32 part = 0, u32 parts = 1) {
        // Whole rows a round, so that a thread keeps its chunk.
        constexpr u32 ROUND = THREADS / CHUNKS, ROUNDS = (COUNT + ROUND - 1) / ROUND;
        constexpr bool REGULAR = (SWIZZLED ? 8 : RUN) % ROUND == 0 || ROUND % (SWIZZLED ? 8 : RUN) == 0;
        u32 first = threadIdx.x % THREADS / CHUNKS, chunk = threadIdx.x % THREADS % CHUNKS;
        if (THREADS % CHUNKS && first >= ROUND) return;
        UNROLL for (u32 round = 0; round < ROUNDS; round++) {
            u32 down = round * ROUND, whole = !REGULAR ? 0 : SWIZZLED ? down / 8 * 8 : down;
            if (round * parts / ROUNDS != part || (COUNT % ROUND && first + down >= COUNT)) continue;
            u8* target = bytes + at(first + down - whole, chunk) + at(whole, 0);
            copy_async(target, source(first, down) + 8 * chunk, (int)down < valid - (int)first);
        }
    }

#if HAS_BULK_COPY
    // The same for rows that lie unbroken at `from`, as eight copies on `ticket`.
    template <u32 THREADS> DEVICE void fetch_bulk(u64* ticket, const u16* from, int valid, u32 warp) {
        static_assert(!SWIZZLED);
        if (threadIdx.x % WARP == 0) {
            UNROLL for (u32 run = 0; run < 8; run += THREADS / WARP) {
                int first = (run + warp) * RUN;
                bulk_copy(ticket, bytes + at(first, 0), from + first * SIZE, max(min(valid - first, (int)RUN), 0) * ROW);
            }
        }
        if (valid >= (int)COUNT) return;
        NO_UNROLL for (u32 i = valid * CHUNKS + threadIdx.x % THREADS; i < COUNT * CHUNKS; i += THREADS)
            *(uint4*)(bytes + at(i / CHUNKS, i % CHUNKS)) = {};
    }
#endif
};

// One warp's share of a block. Scores are in units of log₂.
template <class S> struct AttentionWarp {
    using Queries = HalfRows<S::ROWS, S::SIZE, S::SWIZZLED>;
    using Keys = HalfRows<S::KEYS, S::SIZE, S::SWIZZLED>;
    static constexpr u32 BANDS = S::BANDS, TEAM = S::TEAM, THREADS = S::TEAMS * TEAM * WARP;
    // This warp's share of a tile's keys and of the value columns, in sixteens.
    static constexpr u32 KEY_STEPS = S::KEYS / TEAM / 16, COLUMN_STEPS = S::SIZE / TEAM / 16;
    static_assert(S::ROWS == S::TEAMS * BANDS * 16 && PAGE % S::KEYS == 0);
    static_assert(S::KEYS % (16 * TEAM) == 0 && S::SIZE % (16 * TEAM) == 0 && THREADS >= Keys::CHUNKS);

    // A weight is 2^(score − base). A row's base is a whole number, so that changing it is exact, and moves only when a
    // weight would pass 2^CEILING, to put the largest at 2^HEADROOM. That is seldom, and spares f16's small range.
    static constexpr float CEILING = 15, HEADROOM = 10, NO_BASE = -1e30f;

    // What a warp leaves for its team about one tile. There are two, for alternate tiles.
    struct Post {
        uint4 weights[KEY_STEPS][BANDS][WARP];
        float2 bases[BANDS][8];
    };
    struct Shared {
        Queries q;
        Keys k[S::STAGES], v[S::STAGES];
        Post posts[2][S::TEAMS][TEAM]; // Not allocated for teams of one.
    };
    static constexpr u32 BYTES = sizeof(Queries) + 2 * S::STAGES * sizeof(Keys) + (TEAM > 1 ? sizeof(Shared::posts) : 0);
    static_assert(S::SHARED == BYTES + (S::BULK ? 32 : 0));

    Shared& shared = *dynamic_shared<Shared>();
    // The shuffle tells the compiler that a warp's lanes agree.
    const u32 index = shuffle(threadIdx.x / WARP, 0), lane = threadIdx.x % WARP, member = index % TEAM, team = index / TEAM;
    // Indexed by band and by half: a lane has a part of rows lane / 4 and lane / 4 + 8.
    float out[BANDS][2 * COLUMN_STEPS][4] = {}, out_base[BANDS][2];
    float sum[BANDS][2] = {}, sum_base[BANDS][2];
    float scores[BANDS][2 * KEY_STEPS][4];
    uint4 weights[KEY_STEPS][BANDS];

    DEVICE u32 row(u32 band, u32 half) const { return Queries::row((team * BANDS + band) * 16 + half * 8 + lane / 4); }

#define EACH_ROW UNROLL for (u32 band = 0; band < BANDS; band++) UNROLL for (u32 half = 0; half < 2; half++)

    DEVICE void start(const AttentionJob<S>& job, const float* sinks) {
        EACH_ROW {
            float base = NO_BASE;
            if (sinks && job.split == 0) {
                float sink = fmaxf(sinks[job.head(row(band, half))] * LOG2_E, NO_BASE);
                base = ceilf(sink) - HEADROOM;
                if (member == 0 && lane % 4 == 0) sum[band][half] = fast_exp2(sink - base);
            }
            out_base[band][half] = sum_base[band][half] = base;
        }
    }

    template <class Work> DEVICE void score(u32 tile, Work meanwhile) {
        u32 q = Queries::at(Queries::row(team * BANDS * 16 + lane % 16), lane / 16);
        u32 k = Keys::at(Keys::row(member * KEY_STEPS * 16 + lane / 16 * 8 + lane % 8), lane / 8 % 2);
        const Keys& keys = shared.k[tile % S::STAGES];
        EACH_ROW UNROLL for (auto& score : scores[band]) score[2 * half] = score[2 * half + 1] = 0;
        UNROLL for (u32 d = 0; d < S::SIZE / 16; d++) {
            u32 a[BANDS][4], b[4];
            UNROLL for (u32 band = 0; band < BANDS; band++) shared.q.load(a[band], q, band, d);
            UNROLL for (u32 n = 0; n < KEY_STEPS; n++) {
                keys.load(b, k, n, d);
                if (n == KEY_STEPS - 1) meanwhile(d, S::SIZE / 16);
                UNROLL for (u32 band = 0; band < BANDS; band++) {
                    mma(scores[band][2 * n], a[band], b[0], b[1]);
                    mma(scores[band][2 * n + 1], a[band], b[2], b[3]);
                }
            }
        }
    }

    DEVICE void mask(const AttentionJob<S>& job, int first_key, u32 window) {
        EACH_ROW {
            u32 age = job.position(row(band, half)) - (first_key + Keys::row(member * KEY_STEPS * 16 + lane % 4 * 2));
            UNROLL for (u32 i = 0; i < 4 * KEY_STEPS; i++) {
                // The age of a later key wraps around.
                if (age - Keys::row(i / 2 * 8 + i % 2) >= window) scores[band][i / 2][2 * half + i % 2] = -INFINITE;
            }
        }
    }

    DEVICE void rebase_sum(u32 band, u32 half, float base) {
        sum[band][half] *= fast_exp2(sum_base[band][half] - base);
        sum_base[band][half] = base;
    }

    // Turns the scores into weights, on a base that may be higher than the team knows.
    DEVICE void weigh(u32 tile, float scale) {
        EACH_ROW {
            float top = -INFINITE;
            UNROLL for (auto& score : scores[band]) top = fmaxf(top, fmaxf(score[2 * half], score[2 * half + 1]));
            top = warp_max<4>(top) * scale;
            float base = top > out_base[band][half] + CEILING ? ceilf(top) - HEADROOM : out_base[band][half];
            rebase_sum(band, half, base);
            UNROLL for (u32 n = 0; n < 2 * KEY_STEPS; n++) {
                float a = fast_exp2(fmaf(scores[band][n][2 * half], scale, -base));
                float b = fast_exp2(fmaf(scores[band][n][2 * half + 1], scale, -base));
                sum[band][half] += a + b;
                uint4& to = weights[n / 2][band];
                (n % 2 ? half ? to.w : to.z : half ? to.y : to.x) = pack_halves(a, b);
            }
        }
        if constexpr (TEAM > 1) {
            Post& post = shared.posts[tile % 2][team][member];
            UNROLL for (u32 band = 0; band < BANDS; band++) {
                UNROLL for (u32 n = 0; n < KEY_STEPS; n++) post.weights[n][band][lane] = weights[n][band];
                if (lane % 4 == 0) post.bases[band][lane / 4] = {sum_base[band][0], sum_base[band][1]};
            }
        }
    }

    DEVICE float posted(u32 tile, u32 by, u32 band, u32 half) const {
        float2 pair = shared.posts[tile % 2][team][by].bases[band][lane / 4];
        return half ? pair.y : pair.x;
    }

    // Moves to the highest base that the team has used for `tile`.
    DEVICE void rebase(u32 tile) {
        float base[BANDS][2];
        bool moved = false;
        EACH_ROW {
            base[band][half] = sum_base[band][half];
            if constexpr (TEAM > 1)
                UNROLL for (u32 by = 0; by < TEAM; by++) base[band][half] = fmaxf(base[band][half], posted(tile, by, band, half));
            moved |= base[band][half] != out_base[band][half];
        }
        if (!ballot(moved)) return;
        EACH_ROW {
            float keep = fast_exp2(out_base[band][half] - base[band][half]);
            UNROLL for (auto& values : out[band]) values[2 * half] *= keep, values[2 * half + 1] *= keep;
            rebase_sum(band, half, out_base[band][half] = base[band][half]);
        }
    }

    template <class Work> DEVICE void add_values(u32 tile, Work meanwhile) {
        const Keys& values = shared.v[tile % S::STAGES];
        u32 v = Keys::at(Keys::row(lane % 16), member * COLUMN_STEPS * 2 + lane / 16);
        UNROLL for (u32 n = 0; n < S::KEYS / 16; n++) {
            u32 a[BANDS][4], b[4];
            UNROLL for (u32 band = 0; band < BANDS; band++) {
                uint4 w;
                if constexpr (TEAM > 1) {
                    auto factor = [&](u32 half) {
                        float f = fast_exp2(posted(tile, n / KEY_STEPS, band, half) - out_base[band][half]);
                        return pack_halves(f, f);
                    };
                    u32 upper = factor(0), lower = factor(1);
                    w = shared.posts[tile % 2][team][n / KEY_STEPS].weights[n % KEY_STEPS][band][lane];
                    w = {half2_mul(w.x, upper), half2_mul(w.y, lower), half2_mul(w.z, upper), half2_mul(w.w, lower)};
                } else {
                    w = weights[n][band];
                }
                a[band][0] = w.x, a[band][1] = w.y, a[band][2] = w.z, a[band][3] = w.w;
            }
            UNROLL for (u32 d = 0; d < COLUMN_STEPS; d++) {
                values.template load<true>(b, v, n, d);
                meanwhile(n * COLUMN_STEPS + d, S::KEYS / 16 * COLUMN_STEPS);
                UNROLL for (u32 band = 0; band < BANDS; band++) {
                    mma(out[band][2 * d], a[band], b[0], b[1]);
                    mma(out[band][2 * d + 1], a[band], b[2], b[3]);
                }
            }
        }
    }

    // Writes the result, whole or partial. The posts of `tile` must be free.
    DEVICE void finish(const AttentionArgs& args, const AttentionJob<S>& job, u32 tile) {
        EACH_ROW sum[band][half] = warp_sum<4>(sum[band][half]);
        if constexpr (TEAM > 1) {
            UNROLL for (u32 band = 0; band < BANDS; band++)
                if (lane % 4 == 0) shared.posts[tile % 2][team][member].bases[band][lane / 4] = {sum[band][0], sum[band][1]};
            __syncthreads();
        }
        EACH_ROW {
            u32 r = row(band, half), partial = (job.slot + job.split) * S::ROWS + r;
            if (r >= job.rows()) continue;
            float total = TEAM > 1 ? 0 : sum[band][half];
            if constexpr (TEAM > 1) UNROLL for (u32 by = 0; by < TEAM; by++) total += posted(tile, by, band, half);
            // A split may hold no key that this row sees.
            float share = total == 0 ? 0 : fast_reciprocal(total);
            float* to = job.splits > 1 ? args.partials + partial * S::SIZE : args.out + job.place(r) * S::SIZE;
            to += member * COLUMN_STEPS * 16 + lane % 4 * 2;
            UNROLL for (u32 d = 0; d < 2 * COLUMN_STEPS; d++)
                *(float2*)(to + 8 * d) = {out[band][d][2 * half] * share, out[band][d][2 * half + 1] * share};
            if (job.splits > 1 && member == 0 && lane % 4 == 0)
                args.partials[args.budget * S::ROWS * S::SIZE + partial] = out_base[band][half] + fast_log2(total);
        }
    }
#undef EACH_ROW
};

template <class S> DEVICE void attend(const AttentionArgs& args) {
    using Warp = AttentionWarp<S>;
    dependent_release();
    const auto job = AttentionJob<S>::template find<false>(args, blockIdx.x);
    if (!job.splits) return;
    const u32 all_tiles = job.tiles(args.window), skipped = all_tiles * job.split / job.splits;
    const u32 tiles = all_tiles * (job.split + 1) / job.splits - skipped;
    const int first_key = (job.first_tile(args.window) + skipped) * S::KEYS;
    const int first_position = job.position(0), end = job.position(S::ROWS - 1) + 1;

    Warp warp;
    auto keys_of = [&](u32 tile) {
        u32 key = min(first_key + (int)tile * S::KEYS, (end - 1) / S::KEYS * S::KEYS);
        return (const u16*)(job.part.pages[key / PAGE] + args.layer_offset) + (job.kv_head() * PAGE + key % PAGE) * S::SIZE;
    };
    // Half of the warps lead, and the others follow. Where one kind does other work, the matrix units serve the other.
    constexpr bool STAGGERED = S::TEAMS >= 4 && !(S::KNOBS & 1);
    constexpr u32 SPREAD = S::KNOBS / 16 % 4;
    constexpr bool HALF_FETCH = STAGGERED && HAS_ASYNC_COPY && !SPREAD && !(S::KNOBS & 128);
    constexpr u32 FETCHERS = Warp::THREADS / (HALF_FETCH ? 2 : 1);
    constexpr bool EARLY_KEYS = S::STAGES > 1 && !STAGGERED && !SPREAD;
    const bool leads = STAGGERED && warp.team < S::TEAMS / 2, weighs_first = S::TEAM > 1 && leads;
    constexpr u32 TO_VALUES = S::KV_HEADS * PAGE * S::SIZE;
    u64* tickets = (u64*)(dynamic_shared() + Warp::BYTES);
    // Rows past the end may hold NaNs, which a weight of zero would not remove.
    auto fetch = [&](bool values, const u16* keys, u32 tile, u32 part = 0, u32 parts = 1) {
        auto& to = (values ? warp.shared.v : warp.shared.k)[tile % S::STAGES];
        const u16* from = keys + (values ? TO_VALUES : 0);
        if (HALF_FETCH && leads == values) return;
        int valid = end - first_key - tile * S::KEYS;
#if HAS_BULK_COPY
        if constexpr (S::BULK) return to.template fetch_bulk<FETCHERS>(tickets + 2 * values + tile % S::STAGES, from, valid, warp.index % (FETCHERS / WARP));
#endif
        auto source = [=](u32 first, u32 down) { return from + first * S::SIZE + down * S::SIZE; };
        to.template fetch<FETCHERS>(valid, source, part, parts);
    };
    auto await = [&](bool values, u32 tile) {
#if HAS_BULK_COPY
        if constexpr (S::BULK) bulk_wait(tickets + 2 * values + tile % S::STAGES, tile / S::STAGES);
#endif
    };
    auto barrier = [&](bool copies) {
        if (copies) copy_commit(), copy_wait();
        __syncthreads();
    };
    auto prefetch = [&](const u16* keys) {
        NO_UNROLL for (u32 at = threadIdx.x * 64; at < S::KEYS * S::SIZE; at += Warp::THREADS * 64)
            prefetch_l2(keys + at), prefetch_l2(keys + TO_VALUES + at);
    };

    const u16* current = keys_of(0);
    const bool ahead = S::READS_AHEAD && first_key + S::KEYS <= job.part.start;
#if HAS_BULK_COPY
    if constexpr (S::BULK) {
        if (threadIdx.x < 4) bulk_prepare(tickets + threadIdx.x, 8);
        __syncthreads();
    }
#endif
    warp.start(job, args.sinks);
    if (!ahead) {
        if (S::READS_AHEAD) prefetch(current);
        dependent_wait();
    }
    if (tiles) fetch(false, current, 0), fetch(true, current, 0);
    if (ahead) dependent_wait();
    auto query = [&](u32 first, u32 down) { return args.q + job.place(min(first + down, job.rows() - 1)) * S::SIZE; };
    warp.shared.q.template fetch<Warp::THREADS>(job.rows(), query);
    if (S::BULK) copy_commit(), copy_wait();

    // The values lag one tile behind the keys, so that a tile can be weighed before or after they are added.
    NO_UNROLL for (u32 tile = 0; tile <= tiles; tile++) {
        // Looked up before the barrier, which hides the wait.
        const int coming = tile + S::STAGES - 2;
        const u16 *previous = keys_of(max(coming, 0)), *next = EARLY_KEYS ? keys_of(tile + 1) : nullptr;
        const bool more_values = coming > 0 && coming < (int)tiles, more_keys = tile + 1 < tiles;
        barrier(!S::BULK);
        if (more_values && (!SPREAD || tile == tiles)) fetch(true, previous, coming);
        if (!EARLY_KEYS) next = keys_of(tile + 1);
        else if (more_keys) fetch(false, next, tile + 1);
        // Plain copies are waited for at once, so their bytes had better be near.
        if (!HAS_ASYNC_COPY && more_keys) prefetch(next);
        if (tile > 0) warp.rebase(tile - 1);
        if (tile < tiles) {
            await(false, tile);
            warp.score(tile, [&](u32 step, u32 steps) {
                u32 parts = max(steps * SPREAD / 4, 1u);
                if (SPREAD && step < parts && more_values) fetch(true, previous, coming, step, parts);
            });
            int key = first_key + tile * S::KEYS;
            if (key + S::KEYS - 1 > first_position || end - key > args.window) warp.mask(job, key, args.window);
        }
        if (S::STAGES == 1) barrier(!S::BULK);
        if (more_keys && (SPREAD ? tile == 0 : !EARLY_KEYS)) fetch(false, next, tile + 1);
        if (weighs_first && tile < tiles) warp.weigh(tile, args.scale * LOG2_E);
        if (tile > 0) {
            await(true, tile - 1);
            warp.add_values(tile - 1, [&](u32 step, u32 steps) {
                u32 parts = max(steps * SPREAD / 4, 1u);
                if (SPREAD && step < parts && more_keys) fetch(false, next, tile + 1, step, parts);
            });
        }
        if (!weighs_first && tile < tiles) warp.weigh(tile, args.scale * LOG2_E);
    }
    warp.finish(args, job, tiles);
}
