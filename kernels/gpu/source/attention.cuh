// Causal softmax attention over f16 keys and values (ring.cuh), tiled as in FlashAttention-2, for reading and writing
// alike. Where they are PACKED in 8 bits (packed.cuh), each tile becomes f16 in shared memory.
//
// A block takes ROWS rows (attention_jobs.cuh) through its keys, KEYS at a time. Its warps form TEAMS teams of TEAM
// warps, and a team owns BANDS bands of 16 rows. Within a team, each warp scores its share of the keys and then sums
// its share of the value columns, so the weights pass through shared memory. With few rows that keeps several warps
// busy; with many, each fragment loaded from shared memory serves two bands, and that bandwidth is what limits large
// heads. Where shared memory holds too few keys to share out, each warp of a team scores them all.
#pragma once
#include "attention_jobs.cuh"
#include "packed.cuh"

// Rows of SIZE halves in shared memory, placed so that ldmatrix meets no bank conflict. A chunk is 16 bytes.
template <u32 SIZE> struct HalfRows {
    static constexpr bool SWIZZLED = SIZE >= 64 && (SIZE & (SIZE - 1)) == 0;
    static constexpr u32 CHUNKS = SIZE / 8, STRIDE = 2 * SIZE + (SWIZZLED ? 0 : 16);

    static DEVICE u32 at(u32 row, u32 chunk) { return row * STRIDE + 16 * (SWIZZLED ? chunk ^ row % 8 : chunk); }

    // Loads the 16×16 square that lies `down` and `across` squares on from the one where this lane gives `offset`.
    template <bool TRANSPOSED = false, class Operand>
    static DEVICE void load(Operand& m, const u8* rows, u32 offset, u32 down, u32 across) {
        const u8* row = rows + (SWIZZLED ? offset ^ across % 4 * 32 : offset);
        u32 rest = (SWIZZLED ? across / 4 * 128 : across * 32) + down * 16 * STRIDE;
        if constexpr (TRANSPOSED) ldmatrix_transposed(m, row, rest);
        else ldmatrix(m, row, rest);
    }

    // Has THREADS threads start to copy ROWS rows, of which those from `valid` on become zero.
    template <u32 ROWS, u32 THREADS, class Source> static DEVICE void fetch(u8* to, int valid, Source source) {
        // Whole rows a round, so that a thread keeps its chunk.
        constexpr u32 ROUND = THREADS / CHUNKS;
        u32 first = threadIdx.x % THREADS / CHUNKS, chunk = threadIdx.x % THREADS % CHUNKS;
        if (THREADS % CHUNKS && first >= ROUND) return;
        copy_each<ROWS, ROUND>([&](u32 down, auto copy) {
            if (ROWS % ROUND && first + down >= ROWS) return;
            u8* target = to + at(first + down % 8, chunk) + down / 8 * 8 * STRIDE;
            copy(target, source(first, down) + 8 * chunk, (int)down < valid - (int)first);
        });
        copy_commit();
    }
};

// One warp's share of a block. Scores are in units of log₂.
template <class S> struct AttentionWarp {
    using Rows = HalfRows<S::SIZE>;
    static constexpr u32 BANDS = S::BANDS, TEAM = S::TEAM, THREADS = S::TEAMS * TEAM * WARP;
    static constexpr u32 SCORERS = S::KEYS >= 16 * TEAM ? TEAM : 1;
    // This warp's share of a tile's keys and of the value columns, in sixteens.
    static constexpr u32 KEY_STEPS = S::KEYS / SCORERS / 16, COLUMN_STEPS = S::SIZE / TEAM / 16;
    static_assert(S::ROWS == S::TEAMS * BANDS * 16 && S::Kept::SPAN % S::KEYS == 0);
    static_assert(S::KEYS % (16 * SCORERS) == 0 && S::SIZE % (16 * TEAM) == 0 && THREADS >= Rows::CHUNKS);

    // A weight is 2^(score − base). A row's base is a whole number, so that changing it is exact, and moves only when a
    // weight would pass 2^CEILING, to put the largest at 2^HEADROOM. That is seldom, and spares f16's small range.
    static constexpr float CEILING = 15, HEADROOM = 10, NO_BASE = -1e30f;

    // What a warp leaves for its team about one tile. There are two, for alternate tiles.
    struct Post {
        uint4 weights[KEY_STEPS][BANDS][WARP];
        float2 bases[BANDS][8];
    };
    struct Shared {
        u8 q[S::ROWS * Rows::STRIDE], k[S::STAGES][S::KEYS * Rows::STRIDE], v[S::STAGES][S::KEYS * Rows::STRIDE];
        Post posts[2][S::TEAMS][SCORERS]; // Not allocated for one scorer.
    };
    static_assert(S::SHARED == sizeof(Shared) - (SCORERS > 1 ? 0 : sizeof(Shared::posts)));

    Shared& shared = *dynamic_shared<Shared>();
    // The shuffle tells the compiler that a warp's lanes agree.
    const u32 index = shuffle(threadIdx.x / WARP, 0), member = index % TEAM, team = index / TEAM;
    const u32 scorer = member % SCORERS, lane = threadIdx.x % WARP;
    // Indexed by band and by half: a lane has a part of rows lane / 4 and lane / 4 + 8. `out` is in pairs' order.
    float out[BANDS][2 * COLUMN_STEPS][4] = {}, out_base[BANDS][2];
    float sum[BANDS][2] = {}, sum_base[BANDS][2];
    float scores[BANDS][2 * KEY_STEPS][4];
    uint4 weights[KEY_STEPS][BANDS];

    DEVICE u32 row(u32 band, u32 half) const { return (team * BANDS + band) * 16 + half * 8 + lane / 4; }

#define EACH_ROW UNROLL for (u32 band = 0; band < BANDS; band++) UNROLL for (u32 half = 0; half < 2; half++)

    template <u32 N> static DEVICE void rearrange(float (&sums)[BANDS][N][4]) {
        UNROLL for (auto& band : sums) UNROLL for (u32 n = 0; n < N; n += 2) rearrange_pair(band[n], band[n + 1]);
    }

    DEVICE void start(const AttentionJob<S>& job, const float* sinks) {
        EACH_ROW {
            float base = NO_BASE;
            if (sinks && job.split == 0) {
                float sink = fmaxf(sinks[job.head(row(band, half))] * LOG2_E, NO_BASE);
                base = ceilf(sink) - HEADROOM;
                if (scorer == 0 && lane % 4 == 0) sum[band][half] = fast_exp2(sink - base);
            }
            out_base[band][half] = sum_base[band][half] = base;
        }
    }

    DEVICE void score(u32 tile) {
        u32 q = Rows::at(team * BANDS * 16 + lane % 16, lane / 16);
        u32 k = Rows::at(scorer * KEY_STEPS * 16 + lane / 16 * 8 + lane % 8, lane / 8 % 2);
        EACH_ROW UNROLL for (auto& score : scores[band]) score[2 * half] = score[2 * half + 1] = 0;
        UNROLL for (u32 d = 0; d < S::SIZE / 16; d++) {
            Square<false> a[BANDS];
            Square<true> b;
            UNROLL for (u32 band = 0; band < BANDS; band++) Rows::load(a[band], shared.q, q, band, d);
            UNROLL for (u32 n = 0; n < KEY_STEPS; n++) {
                Rows::load(b, shared.k[tile % S::STAGES], k, n, d);
                UNROLL for (u32 band = 0; band < BANDS; band++) mma_pair(scores[band][2 * n], scores[band][2 * n + 1], a[band], b);
            }
        }
        rearrange(scores);
    }

    DEVICE void mask(const AttentionJob<S>& job, int first_key, u32 window) {
        EACH_ROW {
            u32 age = job.position(row(band, half)) - (first_key + scorer * KEY_STEPS * 16 + lane % 4 * 2);
            UNROLL for (u32 i = 0; i < 4 * KEY_STEPS; i++) {
                // The age of a later key wraps around.
                if (age - (i / 2 * 8 + i % 2) >= window) scores[band][i / 2][2 * half + i % 2] = -INFINITE;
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
        if constexpr (SCORERS > 1) {
            Post& post = shared.posts[tile % 2][team][scorer];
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
            UNROLL for (u32 by = 0; SCORERS > 1 && by < SCORERS; by++)
                base[band][half] = fmaxf(base[band][half], posted(tile, by, band, half));
            moved |= base[band][half] != out_base[band][half];
        }
        if (!ballot(moved)) return;
        rearrange(out);
        EACH_ROW {
            float keep = fast_exp2(out_base[band][half] - base[band][half]);
            UNROLL for (auto& values : out[band]) values[2 * half] *= keep, values[2 * half + 1] *= keep;
            rebase_sum(band, half, out_base[band][half] = base[band][half]);
        }
        rearrange(out);
    }

    DEVICE void add_values(u32 tile) {
        u32 v = Rows::at(lane % 16, member * COLUMN_STEPS * 2 + lane / 16);
        UNROLL for (u32 n = 0; n < S::KEYS / 16; n++) {
            u32 a[BANDS][4], b[4];
            UNROLL for (u32 band = 0; band < BANDS; band++) {
                uint4 w;
                if constexpr (SCORERS > 1) {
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
                Rows::template load<true>(b, shared.v[tile % S::STAGES], v, n, d);
                UNROLL for (u32 band = 0; band < BANDS; band++) mma_pair(out[band][2 * d], out[band][2 * d + 1], a[band], b);
            }
        }
    }

    // Writes the result, whole or partial. The sums pass through the posts of `tile`, which must be free.
    DEVICE void finish(const AttentionArgs& args, const AttentionJob<S>& job, u32 tile) {
        rearrange(out);
        EACH_ROW sum[band][half] = warp_sum<4>(sum[band][half]);
        if constexpr (SCORERS > 1) {
            Post& post = shared.posts[tile % 2][team][scorer];
            UNROLL for (u32 band = 0; band < BANDS; band++)
                if (lane % 4 == 0) post.bases[band][lane / 4] = {sum[band][0], sum[band][1]};
            __syncthreads();
        }
        EACH_ROW {
            u32 r = row(band, half), partial = (job.slot + job.split) * S::ROWS + r;
            if (r >= job.rows()) continue;
            float total = SCORERS > 1 ? 0 : sum[band][half];
            if constexpr (SCORERS > 1) UNROLL for (u32 by = 0; by < SCORERS; by++) total += posted(tile, by, band, half);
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
    using Rows = typename Warp::Rows;
    // ROW is what a head takes of a span for each position, in halves.
    constexpr u32 SPAN = S::Kept::SPAN, ROW = S::PACKED ? S::SIZE / 16 * 9 : S::SIZE;
    constexpr u32 TO_VALUES = S::KV_HEADS * SPAN * ROW;
    dependent_release();
    const auto job = AttentionJob<S>::template find<false>(args, args.first_block + blockIdx.x);
    if (!job.splits) return;
    const u32 all_tiles = job.tiles(args.window), skipped = all_tiles * job.split / job.splits;
    const u32 tiles = all_tiles * (job.split + 1) / job.splits - skipped;
    const int first_key = (job.first_tile(args.window) + skipped) * S::KEYS;
    const int first_position = job.position(0), end = job.position(S::ROWS - 1) + 1;
    auto key_of = [&](u32 tile) { return first_key + (int)tile * S::KEYS; };
    auto keys_of = [&](u32 tile) {
        u32 key = min(key_of(tile), (end - 1) / S::KEYS * S::KEYS);
        const u16* layer = (const u16*)typename S::Kept{args.layer_offset, args.spill}.span(job.part, key);
        return layer + (job.kv_head() * SPAN + key % SPAN) * ROW;
    };

    // In a large block half of the warps lead. They copy the keys and weigh first, while the others copy the values and
    // weigh last, so that the matrix units nearly always have some warp to serve: 8% faster on an H100.
    Warp warp;
    constexpr bool STAGGERED = S::TEAMS >= 4 && HAS_ASYNC_COPY;
    const bool leads = STAGGERED && warp.team < S::TEAMS / 2, weighs_first = Warp::SCORERS > 1 && leads;
    constexpr u32 COPIERS = Warp::THREADS / (STAGGERED ? 2 : 1);
    using Codes = PackedRows<Rows, S::KEYS, COPIERS>;
    // Rows past the end may hold NaNs, which a weight of zero would not remove.
    auto fetch = [&](bool values, const u16* keys, u32 tile) {
        if (STAGGERED && leads == values) return;
        u8* to = (values ? warp.shared.v : warp.shared.k)[tile % S::STAGES];
        auto source = [=](u32 first, u32 down) { return keys + values * TO_VALUES + first * S::SIZE + down * S::SIZE; };
        if constexpr (S::PACKED) Codes::fetch(to, end - key_of(tile), source(0, 0));
        else Rows::template fetch<S::KEYS, COPIERS>(to, end - key_of(tile), source);
    };
    auto expand = [&](bool values, u32 tile) {
        if (!S::PACKED || (STAGGERED && leads == values) || tile >= tiles) return;
        Codes::expand((values ? warp.shared.v : warp.shared.k)[tile % S::STAGES]);
    };
    auto prefetch = [&](const u16* keys) {
        NO_UNROLL for (u32 at = threadIdx.x * 64; at < S::KEYS * ROW; at += Warp::THREADS * 64)
            prefetch_l2(keys + at), prefetch_l2(keys + TO_VALUES + at);
    };

    // Rows of earlier steps can be copied while the kernel before still runs.
    const u16* first = keys_of(0);
    const bool ahead = S::READS_AHEAD && first_key + S::KEYS <= job.part.start;
    warp.start(job, args.sinks);
    if (!ahead) {
        if (S::READS_AHEAD) prefetch(first);
        dependent_wait();
    }
    if (tiles) fetch(false, first, 0), fetch(true, first, 0);
    if (ahead) dependent_wait();
    auto query = [&](u32 first, u32 down) { return args.q + job.place(min(first + down, job.rows() - 1)) * S::SIZE; };
    Rows::template fetch<S::ROWS, Warp::THREADS>(warp.shared.q, job.rows(), query);

    // The values lag one tile behind the keys, so that a tile can be weighed before or after they are added. With one
    // stage, keys are copied while values are in use and the other way round; with two, both are always under way.
    constexpr bool EARLY_KEYS = S::STAGES > 1 && !STAGGERED;
    NO_UNROLL for (u32 tile = 0; tile <= tiles; tile++) {
        // Pages are looked up well before they are needed.
        const int due = tile + S::STAGES - 2;
        const u16 *due_keys = keys_of(max(due, 0)), *next = EARLY_KEYS ? keys_of(tile + 1) : nullptr;
        const bool more = tile + 1 < tiles;
        copy_wait();
        expand(false, tile);
        if (S::STAGES > 1) expand(true, tile - 1);
        __syncthreads();
        if (due > 0 && due < (int)tiles) fetch(true, due_keys, due);
        if (!EARLY_KEYS) next = keys_of(tile + 1);
        if (EARLY_KEYS && more) fetch(false, next, tile + 1);
        // A plain copy is waited for at once, so its bytes had better be near.
        if (!HAS_ASYNC_COPY && more) prefetch(next);
        if (tile > 0) warp.rebase(tile - 1);
        if (tile < tiles) {
            warp.score(tile);
            int key = key_of(tile);
            if (key + S::KEYS - 1 > first_position || end - key > args.window) warp.mask(job, key, args.window);
        }
        if (S::STAGES == 1) copy_wait(), expand(true, tile - 1), __syncthreads();
        if (!EARLY_KEYS && more) fetch(false, next, tile + 1);
        if (weighs_first && tile < tiles) warp.weigh(tile, args.scale * LOG2_E);
        if (tile > 0) warp.add_values(tile - 1);
        if (!weighs_first && tile < tiles) warp.weigh(tile, args.scale * LOG2_E);
    }
    warp.finish(args, job, tiles);
}
