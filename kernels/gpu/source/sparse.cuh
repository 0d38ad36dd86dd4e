// Softmax attention in which each token has its own list of f16 rows, which all its heads see: the heads are the rows
// of the matrix instructions. It serves reading and writing alike.
//
// The grid is (token, BANDS bands of 16 heads that read one key head, split of the list). A band has a team of warps,
// each of which holds its share of the columns of the queries and of the results in registers. So only keys, and the
// team's partial scores, pass through shared memory.
//
// S has HEADS, KV_HEADS, SIZE and HAS_VALUES; the SPAN, WINDOW, BLOCKS and CHOSEN of `hearth_quant::sparse::Reach`,
// 0 for none; the rows in a window's RING; and the tile's BANDS, TEAM and KEYS.
#pragma once
#include "attention.cuh"
#include "blocks.cuh"

enum class Blocks { Hidden, Pooled, Tokens };

// The twin of `SparseArgs` in src/sparse.rs.
struct SparseArgs {
    const Part* parts;
    const Token* tokens;
    const u16* q;
    const u16* fresh; // With a window, the rows of this step. Earlier ones lie in a ring in the sequence's block.
    const float* chosen;
    const float* sinks;
    float* out;
    float* partials; // For each token, split and head: its result, and the log₂ of its sum of weights.
    u64 page_offset, ring_offset;
    int splits;
    float scale;
};

// The list of token blockIdx.x. A row holds each head's key, and then each head's value if they differ.
template <class S> struct List {
    static constexpr int WIDTH = S::KV_HEADS * S::SIZE * (1 + S::HAS_VALUES), RECORD = S::SIZE + 4;
    const SparseArgs& args;
    const int position = args.tokens[blockIdx.x].position;
    const Part part = args.parts[args.tokens[blockIdx.x].part];
    const int recent = S::WINDOW > 0 ? min(position + 1, S::WINDOW) : (position + 1) % S::SPAN;
    const int blocks = min((position + 1) / S::SPAN, S::CHOSEN > 0 ? S::CHOSEN : position + 1);
    const int count = recent + blocks * (S::BLOCKS == Blocks::Tokens ? S::SPAN : S::BLOCKS == Blocks::Pooled);
    // Rows for each split.
    const int stretch = ceil_div(ceil_div(count, S::KEYS), args.splits) * S::KEYS;

    DEVICE u16* kept(int at) const { return (u16*)(part.block + args.ring_offset) + at % S::RING * WIDTH; }

    DEVICE const u16* token(int at) const {
        if (S::WINDOW == 0) return paged_row<1, WIDTH>(part, args.page_offset, at);
        return at < part.start ? kept(at) : args.fresh + (i64)(part.first_row + at - part.start) * WIDTH;
    }

    DEVICE const u16* row(int index) const {
        if (index < recent) return token(position - index);
        const int far = index - recent, place = S::BLOCKS == Blocks::Pooled ? far : far / S::SPAN;
        const int block = S::CHOSEN > 0 ? (int)args.chosen[(i64)blockIdx.x * S::CHOSEN + place] : place;
        if (S::BLOCKS == Blocks::Pooled) return paged_row<S::SPAN, WIDTH>(part, args.page_offset, block);
        return token(block * S::SPAN + far % S::SPAN);
    }

    DEVICE float* record(int split, int head) const {
        return args.partials + (((i64)blockIdx.x * args.splits + split) * S::HEADS + head) * RECORD;
    }
};

// One warp's band of heads. Scores are in units of log₂, and a lane has a part of heads lane / 4 and lane / 4 + 8.
template <class S> struct SparseWarp {
    using Rows = HalfRows<S::SIZE>;
    // Sixteens of this warp's columns, and rows whose addresses are looked up at once.
    static constexpr int STEPS = S::SIZE / S::TEAM / 16, CHUNK = 512;
    struct Shared {
        u8 tiles[2][1 + S::HAS_VALUES][S::KEYS * Rows::STRIDE];
        float4 posts[S::BANDS][S::TEAM][S::KEYS / 8][WARP];
        const u16* rows[CHUNK];
    };
    static_assert(sizeof(Shared) == S::SHARED);

    Shared& shared = *dynamic_shared<Shared>();
    const u32 index = uniform_warp_index(), band = index / S::TEAM, member = index % S::TEAM, lane = lane_index();
    u32 q[STEPS][4];
    float out[2 * STEPS][4] = {}, top[2] = {-1e30f, -1e30f}, sum[2] = {};

    DEVICE void score(const u8* keys) {
        const u32 at = Rows::at(lane / 16 * 8 + lane % 8, 2 * STEPS * member + lane / 8 % 2);
        float scores[S::KEYS / 8][4] = {};
        UNROLL for (int d = 0; d < STEPS; d++) UNROLL for (int n = 0; n < S::KEYS / 16; n++) {
            u32 b[4];
            Rows::load(b, keys, at, n, d);
            mma(scores[2 * n], q[d], b[0], b[1]);
            mma(scores[2 * n + 1], q[d], b[2], b[3]);
        }
        UNROLL for (int n = 0; n < S::KEYS / 8; n++) {
            shared.posts[band][member][n][lane] = {scores[n][0], scores[n][1], scores[n][2], scores[n][3]};
        }
    }

    // Adds the first `count` values of a tile, by the team's scores.
    DEVICE void add_values(const u8* values, int count, float scale) {
        float scores[S::KEYS / 8][4] = {}, keep[2];
        UNROLL for (int n = 0; n < S::KEYS / 8; n++) UNROLL for (int by = 0; by < S::TEAM; by++) {
            const float4 post = shared.posts[band][by][n][lane];
            scores[n][0] += post.x, scores[n][1] += post.y, scores[n][2] += post.z, scores[n][3] += post.w;
        }
        u32 weights[S::KEYS / 16][4];
        UNROLL for (int half = 0; half < 2; half++) {
            float highest = top[half];
            UNROLL for (int i = 0; i < S::KEYS / 4; i++) {
                float& score = scores[i / 2][2 * half + i % 2];
                score = i / 2 * 8 + (int)lane % 4 * 2 + i % 2 < count ? score * scale : -INFINITE;
                highest = fmaxf(highest, score);
            }
            highest = warp_max<4>(highest);
            keep[half] = fast_exp2(top[half] - highest), top[half] = highest, sum[half] *= keep[half];
            UNROLL for (int n = 0; n < S::KEYS / 8; n++) {
                const float a = fast_exp2(scores[n][2 * half] - highest);
                const float b = fast_exp2(scores[n][2 * half + 1] - highest);
                sum[half] += a + b;
                weights[n / 2][n % 2 * 2 + half] = pack_halves(a, b);
            }
        }
        if (ballot(keep[0] != 1.f || keep[1] != 1.f)) {
            UNROLL for (auto& four : out) UNROLL for (int i = 0; i < 4; i++) four[i] *= keep[i / 2];
        }
        const u32 at = Rows::at(lane % 16, 2 * STEPS * member + lane / 16);
        UNROLL for (int n = 0; n < S::KEYS / 16; n++) UNROLL for (int d = 0; d < STEPS; d++) {
            u32 b[4];
            Rows::template load<true>(b, values, at, n, d);
            mma(out[2 * d], weights[n], b[0], b[1]);
            mma(out[2 * d + 1], weights[n], b[2], b[3]);
        }
    }
};

template <class S> DEVICE void attend_list(const SparseArgs& args) {
    using Warp = SparseWarp<S>;
    constexpr int GROUP = S::HEADS / S::KV_HEADS, TILES = ceil_div(GROUP, 16 * S::BANDS);
    constexpr int THREADS = S::BANDS * S::TEAM * WARP;
    dependent_release();
    const List<S> list{args};
    const int kv_head = blockIdx.y / TILES;
    const int begin = blockIdx.z * list.stretch, end = min(begin + list.stretch, list.count);
    dependent_wait();
    if (begin >= end) return;

    Warp warp;
    const int own = (blockIdx.y % TILES * S::BANDS + warp.band) * 16 + warp.lane / 4;
    const int column = warp.member * Warp::STEPS * 16 + warp.lane % 4 * 2;
    const auto head_of = [&](int half) { return kv_head * GROUP + min(own + 8 * half, GROUP - 1); };
    const auto place_of = [&](int half) { return ((i64)blockIdx.x * S::HEADS + head_of(half)) * S::SIZE + column; };
    UNROLL for (int half = 0; half < 2; half++) {
        const u32* q = (const u32*)(args.q + place_of(half));
        UNROLL for (int i = 0; i < 2 * Warp::STEPS; i++) warp.q[i / 2][i % 2 * 2 + half] = q[4 * i];
        if (args.sinks && blockIdx.z == 0) {
            warp.top[half] = fmaxf(args.sinks[head_of(half)] * LOG2_E, -1e30f), warp.sum[half] = warp.lane % 4 == 0;
        }
    }

    auto& shared = warp.shared;
    NO_UNROLL for (int first = begin; first < end; first += Warp::CHUNK) {
        const int count = min(end - first, Warp::CHUNK);
        _Pragma("unroll 4") for (int i = threadIdx.x; i < count; i += THREADS) {
            shared.rows[i] = list.row(first + i) + kv_head * S::SIZE;
        }
        __syncthreads();
        const auto fetch = [&](int key) {
            UNROLL for (int kind = 0; kind <= S::HAS_VALUES; kind++) {
                const auto source = [&](u32 row, u32 down) {
                    return shared.rows[min(key + (int)(row + down), count - 1)] + kind * S::KV_HEADS * S::SIZE;
                };
                u8* tile = shared.tiles[key / S::KEYS % 2][kind];
                Warp::Rows::template fetch<S::KEYS, THREADS>(tile, count - key, source);
            }
        };
        fetch(0);
        NO_UNROLL for (int key = 0; key < count; key += S::KEYS) {
            const auto& tile = shared.tiles[key / S::KEYS % 2];
            copy_wait();
            __syncthreads();
            if (key + S::KEYS < count) fetch(key + S::KEYS);
            warp.score(tile[0]);
            __syncthreads();
            warp.add_values(tile[S::HAS_VALUES], count - key, args.scale * LOG2_E);
        }
    }

    UNROLL for (int half = 0; half < 2; half++) {
        const float total = warp_sum<4>(warp.sum[half]), share = fast_reciprocal(total);
        if (own + 8 * half >= GROUP) continue;
        float* to = args.splits > 1 ? list.record(blockIdx.z, head_of(half)) + column : args.out + place_of(half);
        UNROLL for (int d = 0; d < 2 * Warp::STEPS; d++) {
            *(float2*)(to + 8 * d) = {warp.out[d][2 * half] * share, warp.out[d][2 * half + 1] * share};
        }
        if (args.splits > 1 && column == 0) to[S::SIZE] = warp.top[half] + fast_log2(total);
    }
}

// Along y, the first block moves a token's row into the ring, which nothing reads any more, and each of the others
// merges the splits of one head. There are at most 32 splits.
template <class S> DEVICE void finish_list(const SparseArgs& args) {
    dependent_release();
    const List<S> list{args};
    dependent_wait();
    if (blockIdx.y == 0) {
        if (S::WINDOW == 0 || list.position + S::RING < list.part.start + list.part.len) return;
        for (int i = threadIdx.x; i < list.WIDTH / 8; i += blockDim.x) {
            ((uint4*)list.kept(list.position))[i] = ((const uint4*)list.token(list.position))[i];
        }
        return;
    }
    const int head = blockIdx.y - 1, used = ceil_div(list.count, list.stretch);
    const float log = lane_index() < used ? list.record(lane_index(), head)[S::SIZE] : -INFINITE;
    const float weight = fast_exp2(log - warp_max(log)), share = weight * fast_reciprocal(warp_sum(weight));
    const int column = min(4 * (int)threadIdx.x, S::SIZE - 4);
    Floats<4> sum{};
    _Pragma("unroll 8") for (int split = 0; split < used; split++) {
        sum = sum + load_floats<4>(list.record(split, head) + column) * shuffle(share, split);
    }
    store_floats(args.out + ((i64)blockIdx.x * S::HEADS + head) * S::SIZE + column, sum);
}
