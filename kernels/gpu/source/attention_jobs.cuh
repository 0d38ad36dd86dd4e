// How attention's work is dealt to blocks. The rule is evaluated on the card, so a graph stays valid as positions
// change.
//
// A part's rows are its (token, query head) pairs for one key head, and a unit is one tile of such rows. A part's units
// come last tokens first, since those see the most keys. As many as make whole waves of blocks get a block each. The
// rest, of all parts, share `budget` blocks by splitting their keys, and leave partial results to be merged.
#pragma once
#include "ring.cuh"

// The twin of `Args` in src/attention/mod.rs.
struct AttentionArgs {
    const Part* parts;
    const u16* q;
    float* out;
    float* partials; // `budget` tiles of results, then for each of their rows the log₂ of its sum of weights.
    const float* sinks;
    u64 layer_offset, spill;
    int tokens, part_count, wave, budget, window;
    float scale;
    u32 first_block, unused; // Long work takes several launches.
};

// S has the model's HEADS and KV_HEADS, and the tile's ROWS, KEYS and MIN_TILES for a split.
template <class S> struct AttentionJob {
    static constexpr u32 GROUP = S::HEADS / S::KV_HEADS;

    Part part;
    u32 unit;
    u32 split, splits; // No splits: no job.
    u32 slot;          // Where the partial result of the unit's first split goes. The others follow.

    DEVICE u32 row_tiles() const { return (part.len * GROUP + S::ROWS - 1) / S::ROWS; }
    DEVICE u32 kv_head() const { return unit % S::KV_HEADS; }
    DEVICE u32 first_row() const { return (row_tiles() - 1 - unit / S::KV_HEADS) * S::ROWS; }
    DEVICE u32 rows() const { return min(part.len * GROUP - first_row(), (u32)S::ROWS); }
    DEVICE u32 token(u32 row) const { return (first_row() + row) / GROUP; }
    DEVICE int position(u32 row) const { return part.start + token(min(row, rows() - 1)); }
    DEVICE u32 head(u32 row) const { return kv_head() * GROUP + (first_row() + row) % GROUP; }
    // A row's place in q and in the output, counted in heads.
    DEVICE u64 place(u32 row) const { return (u64)(part.first_row + token(row)) * S::HEADS + head(row); }
    DEVICE u32 first_tile(int window) const { return (u32)max(position(0) + 1 - window, 0) / S::KEYS; }
    DEVICE u32 tiles(int window) const { return (u32)position(S::ROWS - 1) / S::KEYS + 1 - first_tile(window); }

    // Job `index` of the attention kernel or, if MERGING, the index-th unit that is split.
    template <bool MERGING> static DEVICE AttentionJob find(const AttentionArgs& args, u32 index) {
        AttentionJob job = {};
        u32 rest, tiles;
        // Turns to the first unit of part p that has no block to itself.
        auto enter = [&](int p) {
            job.part = args.parts[p];
            u32 units = job.row_tiles() * S::KV_HEADS;
            rest = units % args.wave;
            job.unit = units - rest;
            tiles = rest ? job.tiles(args.window) : 0;
        };
        auto more = [&](int p) { return p < args.part_count && job.part.first_row + job.part.len < args.tokens; };

        u32 total = 0;
        NO_UNROLL for (int p = 0; more(p); p++) enter(p), total += rest * tiles;
        job.part = {};
        NO_UNROLL for (int p = 0; more(p); p++) {
            enter(p);
            job.splits = max(min(args.budget * tiles / max(total, 1u), tiles / S::MIN_TILES), 1u);
            if (!MERGING) {
                if (index < job.unit) return {job.part, index, 0, 1, 0};
                index -= job.unit;
            }
            u32 count = MERGING ? (job.splits > 1) * rest : job.splits * rest;
            if (index < count) {
                u32 nth = index % rest;
                return {job.part, job.unit + nth, index / rest, job.splits, job.slot + nth * job.splits};
            }
            index -= count;
            if (job.splits > 1) job.slot += job.splits * rest;
        }
        return {};
    }
};

// Merges the partial results of split units. WAYS neighbouring lanes share four values of a row, and take turns at the
// splits.
template <class S> DEVICE void merge(const AttentionArgs& args) {
    constexpr u32 QUADS = S::SIZE / 4, WAYS = S::MERGE_WAYS, BATCH = S::MERGE_BATCH;
    dependent_release();
    u32 thread = blockIdx.x * blockDim.x + threadIdx.x, way = thread % WAYS;
    u32 quad = thread / WAYS % QUADS, row = thread / WAYS / QUADS;
    auto job = AttentionJob<S>::template find<true>(args, blockIdx.y);
    bool wanted = job.splits && row < job.rows();
    dependent_wait();
    if (!ballot(wanted)) return;

    const float4* values = (const float4*)args.partials + (job.slot * S::ROWS + row) * QUADS + quad;
    const float* logs = args.partials + args.budget * S::ROWS * S::SIZE + job.slot * S::ROWS + row;
    float top = -1e30f, sum = 0;
    float4 out = {};
    auto raise = [&](float to) {
        float keep = fast_exp2(top - to);
        top = to, sum *= keep, out = {out.x * keep, out.y * keep, out.z * keep, out.w * keep};
    };
    NO_UNROLL for (u32 first = way; wanted && first < job.splits; first += WAYS * BATCH) {
        float log[BATCH], highest = top;
        float4 value[BATCH];
        UNROLL for (u32 i = 0; i < BATCH; i++) {
            u32 split = first + i * WAYS;
            log[i] = split < job.splits ? logs[split * S::ROWS] : -INFINITE;
            value[i] = split < job.splits ? values[split * S::ROWS * QUADS] : float4{};
            highest = fmaxf(highest, log[i]);
        }
        raise(highest);
        UNROLL for (u32 i = 0; i < BATCH; i++) {
            float w = fast_exp2(log[i] - top);
            sum += w;
            out.x += w * value[i].x, out.y += w * value[i].y, out.z += w * value[i].z, out.w += w * value[i].w;
        }
    }
    raise(warp_max<WAYS>(top));
    float share = fast_reciprocal(warp_sum<WAYS>(sum));
    auto all = [&](float x) { return warp_sum<WAYS>(x) * share; };
    out = {all(out.x), all(out.y), all(out.z), all(out.w)};
    if (wanted && way == 0) ((float4*)args.out)[job.place(row) * QUADS + quad] = out;
}
