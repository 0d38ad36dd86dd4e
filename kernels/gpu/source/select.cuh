// Chooses each token's best blocks, as `hearth_plugin::Selection` says: one kernel scores all keys, and one picks.
//
// S has the HEADS and their SIZE, the SPAN, the COUNT to choose, and TOKENS: how many tokens' heads, padded to a power
// of two, make 64. HOLDS says whether there are registers for all of them.
#pragma once
#include "blocks.cuh"
#include "route.cuh"
#include "runs.cuh"

// The twin of `SelectArgs` in src/select.rs. A launch serves the step's rows from `first` to `end`.
struct SelectArgs {
    const Part* parts;
    const Token* tokens;
    const u16* q;
    const float* weights; // Null where all are 1.
    float* scores;        // A row of `pitch` values, a multiple of 4, for each of the launch's tokens.
    float* out;
    u64 offset;
    int part_count, first, end, pitch, weights_stride;
    int together; // Warps of a block that take different tokens through the same keys. The others share the keys out.
};

// A warp keeps the 64 heads of a run of tokens in registers, as the right operand, and streams keys through the left
// one straight from their pages. A product may take its columns in any order, so each lane loads 16 bytes at a time.
// Heads are dealt so that lane t of each four gets the results of heads 16t to 16t + 15, and sums most of them itself.
// Unless it HOLDS them, it reads the heads again for each 16 keys, a chunk ahead, and takes all through each chunk.
template <class S> DEVICE void score_keys(const SelectArgs& args) {
    constexpr int CHUNKS = S::SIZE / 32, PADDED = 64 / S::TOKENS, SUMS = ceil_div(16, PADDED), AT_ONCE = S::HOLDS ? 1 : 8;
    dependent_release();
    const int warp = uniform_warp_index(), g = lane_index() / 4, t = lane_index() % 4;
    const int sharing = blockDim.x / WARP / args.together;
    const int number = max(args.first / S::TOKENS - 1, 0) + blockIdx.x * args.together + warp % args.together;
    const Run run = find_run<S::TOKENS>(args.parts, args.part_count, number);
    const int row = run.part.first_row + run.start, keys = (run.part.start + run.start + run.len) / S::SPAN;
    const int step = 16 * sharing * gridDim.y;
    int key = 16 * (blockIdx.y * sharing + warp / args.together);
    dependent_wait();
    if (keys <= S::COUNT || key >= keys || row >= args.end || row + run.len <= args.first) return;

    const auto fetch = [&](uint4 (&to)[2][CHUNKS], int first) {
        UNROLL for (int half = 0; half < 2; half++) {
            const u16* from = paged_row<S::SPAN, S::SIZE>(run.part, args.offset, min(first + g + 8 * half, keys - 1));
            UNROLL for (int i = 0; i < CHUNKS; i++) to[half][i] = ((const uint4*)from)[4 * i + t];
        }
    };
    uint4 q[8][CHUNKS], next[2][CHUNKS];
    const auto fetch_heads = [&](int n, int i) {
        const int slot = g / 2 * 16 + 2 * n + g % 2;
        const i64 head = (i64)(row + min(slot / PADDED, run.len - 1)) * S::HEADS + min(slot % PADDED, S::HEADS - 1);
        q[n][i] = ((const uint4*)(args.q + head * S::SIZE))[4 * i + t];
    };
    fetch(next, key);
    UNROLL for (int i = 0; S::HOLDS && i < 8 * CHUNKS; i++) fetch_heads(i / CHUNKS, i % CHUNKS);
    float weights[16];
    UNROLL for (int i = 0; i < 16; i++) {
        const int token = min((16 * t + i) / PADDED, run.len - 1), head = (16 * t + i) % PADDED;
        const i64 place = (i64)(row + token) * args.weights_stride + head;
        weights[i] = head >= S::HEADS ? 0.f : args.weights ? args.weights[place] : 1.f;
    }

    NO_UNROLL for (; key < keys; key += step) {
        uint4 k[2][CHUNKS];
        UNROLL for (int i = 0; i < 2 * CHUNKS; i++) k[i % 2][i / 2] = next[i % 2][i / 2];
        if (key + step < keys) fetch(next, key + step);
        float sums[SUMS][2] = {};
        UNROLL for (int n = 0; !S::HOLDS && n < 8; n++) fetch_heads(n, 0);
        UNROLL for (int first = 0; first < 8; first += AT_ONCE) {
            float products[AT_ONCE][4] = {};
            UNROLL for (int turn = 0; turn < CHUNKS * AT_ONCE; turn++) {
                const int i = turn / AT_ONCE, n = first + turn % AT_ONCE;
                if (!S::HOLDS && i + 1 < CHUNKS) fetch_heads(n, i + 1);
                mma(products[n - first], {k[0][i].x, k[1][i].x, k[0][i].y, k[1][i].y}, q[n][i].x, q[n][i].y);
                mma(products[n - first], {k[0][i].z, k[1][i].z, k[0][i].w, k[1][i].w}, q[n][i].z, q[n][i].w);
            }
            UNROLL for (int i = 0; i < 4 * AT_ONCE; i++) {
                const int head = 2 * (first + i / 4) + i % 2;
                sums[head / PADDED][i / 2 % 2] += weights[head] * fmaxf(products[i / 4][i % 4], 0.f);
            }
        }
        UNROLL for (int i = 0; i < 2 * SUMS; i++) {
            const float score = warp_sum<ceil_div(PADDED, 16)>(sums[i / 2][i % 2]);
            const int token = 16 * t / PADDED + i / 2, own = key + g + i % 2 * 8;
            const bool wanted = token < run.len && args.first <= row + token && row + token < args.end && own < keys;
            if (wanted && 16 * t % PADDED == 0) args.scores[(i64)(row + token - args.first) * args.pitch + own] = score;
        }
    }
}

// The sum of x over the threads before this one.
template <int THREADS> DEVICE int sum_before(int x) {
    __shared__ int totals[THREADS / WARP];
    const int within = warp_prefix_sum(x);
    __syncthreads();
    if (lane_index() == WARP - 1) totals[warp_index()] = within;
    __syncthreads();
    return warp_sum(lane_index() < warp_index() ? totals[lane_index() % (THREADS / WARP)] : 0) + within - x;
}

// A block finds the COUNT-th highest of a token's scores, eleven bits at a time, and then lists the winners in order,
// which keeps attention's sums repeatable.
template <class S, int THREADS> DEVICE void pick_best(const SelectArgs& args) {
    constexpr int BITS = 11, BINS = 1 << BITS, OWN = BINS / THREADS;
    __shared__ int bins[BINS], found[2];
    dependent_release();
    const int row = args.first + blockIdx.x, keys = (args.tokens[row].position + 1) / S::SPAN;
    float* out = args.out + (i64)row * S::COUNT;
    dependent_wait();
    if (keys <= S::COUNT) {
        for (int i = threadIdx.x; i < S::COUNT; i += THREADS) out[i] = i < keys ? i : -1;
        return;
    }

    // Each warp has a stretch of the scores. `use` gets four ranks at a time, of which those past the end are 0.
    const int stretch = ceil_div(keys, 4 * THREADS) * 4 * WARP, first = warp_index() * stretch;
    const float* scores = args.scores + (i64)blockIdx.x * args.pitch;
    const auto each = [&](auto use) {
        _Pragma("unroll 4") for (int at = first + 4 * lane_index(); at < first + stretch; at += 4 * WARP) {
            const Floats<4> values = load_floats<4>(scores + min(at, (keys - 1) / 4 * 4));
            u32 ranks[4];
            UNROLL for (int i = 0; i < 4; i++) ranks[i] = at + i < keys ? rank_key(values[i]) : 0;
            use(at, ranks);
        }
    };

    // The last winner's rank, as far as it is known, and how many winners agree with it so far.
    u32 last = 0, known = 0;
    int needed = S::COUNT;
    NO_UNROLL for (int round = 0; round < 3; round++) {
        const int shift = max(32 - BITS * (round + 1), 0);
        UNROLL for (int i = 0; i < OWN; i++) bins[i * THREADS + threadIdx.x] = 0;
        __syncthreads();
        each([&](int, const u32 (&ranks)[4]) {
            UNROLL for (u32 rank : ranks) {
                if (rank && (rank & known) == last) atomic_add(bins + (rank >> shift) % BINS, 1);
            }
        });
        __syncthreads();
        const int top = BINS - 1 - threadIdx.x * OWN;
        int counts[OWN], all = 0;
        UNROLL for (int i = 0; i < OWN; i++) all += counts[i] = bins[top - i];
        int above = sum_before<THREADS>(all);
        UNROLL for (int i = 0; i < OWN; above += counts[i++]) {
            if (above < needed && needed <= above + counts[i]) found[0] = top - i, found[1] = needed - above;
        }
        __syncthreads();
        last |= (u32)found[0] << shift, known |= (u32)(BINS - 1) << shift, needed = found[1];
    }

    int higher = 0, equal = 0;
    each([&](int, const u32 (&ranks)[4]) {
        UNROLL for (u32 rank : ranks) higher += rank > last, equal += rank == last;
    });
    higher = shuffle(sum_before<THREADS>(higher), 0), equal = shuffle(sum_before<THREADS>(equal), 0);
    each([&](int at, const u32 (&ranks)[4]) {
        // Both counts of this lane, in one number.
        int own = 0;
        UNROLL for (u32 rank : ranks) own += (rank > last) + ((rank == last) << 16);
        const int within = warp_prefix_sum(own), all = shuffle(within, WARP - 1);
        int above = higher + (within - own) % 65536, beside = equal + (within - own) / 65536;
        UNROLL for (int i = 0; i < 4; i++) {
            if (ranks[i] > last || (ranks[i] == last && beside < needed)) out[above + min(beside, needed)] = at + i;
            above += ranks[i] > last, beside += ranks[i] == last;
        }
        higher += all % 65536, equal += all / 65536;
    });
}
