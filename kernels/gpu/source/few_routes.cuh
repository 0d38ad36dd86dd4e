// The first of three kernels for the routed experts of a few tokens; few_experts.cuh has the others.
//
// One block routes all tokens, and makes jobs of the experts that the card has or is to fetch. It posts the
// choices to the host, whose workers compute the other misses meanwhile. A block for each token prepares its input.
//
// Shape has the constants WIDTH, HIDDEN, COUNT, USED, TOKENS (the most in a step), MIXING, BIASED and SAME_FORMAT, the type
// Activate, the tiles Gate, Up and Down, and for those three in turn offset(i), their place in a slot, and stride(i), their
// spacing in the file.
#pragma once
#include "mail.cuh"
#include "matvec.cuh"
#include "route.cuh"

constexpr u32 SPARES = 8;

// Where a layer's experts are: each one's slot or 0, the three stacks in RAM and how many of their first experts
// are pinned, and empty slots or 0.
template <int COUNT> struct Directory {
    u64 slots[COUNT], stacks[3], pinned, spares[SPARES];
};

struct alignas(16) Job {
    u64 slot;
    u32 choices; // Nibble t tells which of token t's choices it is.
    u16 expert;
    u16 tokens; // Bit t stands for token t.
};

// The card's work in one layer. Resident experts come first, with a job for each of their tokens. Those lie side by side, so
// that they run together and memory is read once. Then comes one job for each expert to be fetched into a spare slot.
template <class Shape> struct alignas(16) Jobs {
    u32 resident, all, needs_cpu;
    Job jobs[Shape::TOKENS * Shape::USED];
    Choice choices[Shape::TOKENS * Shape::USED]; // The factor is zero where the CPU has it.
};

template <class Shape> struct Exchange {
    const Orders* orders;
    const Directory<Shape::COUNT>* directory;
    Post* posts;
    Answer* answer;
    u32* relay;               // On the card: the ticket that a block asks the host for, and the one it got
    float *to_cpu, *from_cpu; // [token][WIDTH], mapped
    Jobs<Shape>* jobs;
    InputOf<typename Shape::Gate> gate_input; // A row for each token
    InputOf<typename Shape::Up> up_input;     // The same memory if SAME_FORMAT
    InputOf<typename Shape::Down> hidden;     // A row for each token and choice
    const float* biases[3];                   // Of gate, up and down, if BIASED
};

// The routing block's shared memory.
template <class Shape> struct Routing {
    Directory<Shape::COUNT> directory;
    Orders orders;
    u32 tokens[Shape::COUNT], choices[Shape::COUNT]; // As in a `Job`
    Choice chosen[Shape::TOKENS * Shape::USED];

    static constexpr u32 FETCHED = 1 << 16; // Among an expert's tokens

    DEVICE bool is_first(u32 token, u32 expert) const { return __ffs(tokens[expert]) == token + 1; }

    // By one warp. The link takes first the experts that several tokens want: they are the CPU's slowest, and the likeliest
    // to be wanted again. Then come those of earlier tokens, which are the least likely to be wrong guesses.
    DEVICE void make_jobs(u32 pairs, Jobs<Shape>* out) {
        const u32 lane = lane_index(), below = (1u << lane) - 1;
        // Each lane gets an expert, and the lanes whose experts are new and resident, missed, fetchable and shared.
        const auto each_expert = [&](auto visit) {
            NO_UNROLL for (u32 pair = lane; pair - lane < pairs; pair += WARP) {
                const u32 expert = chosen[min(pair, pairs - 1)].expert;
                const u32 own = ballot(pair < pairs && is_first(pair / Shape::USED, expert));
                const u32 misses = own & ballot(!directory.slots[expert]);
                const u32 fetchable = misses & ballot(expert < directory.pinned);
                const u32 several = Shape::TOKENS == 1 ? 0 : fetchable & ballot(__popc((u16)tokens[expert]) > 1);
                visit(expert, own & ~misses, misses, fetchable, several);
            }
        };
        u32 resident = 0, missed = 0, shared = 0, placed = 0, fetched = 0;
        each_expert([&](u32 expert, u32 hits, u32 misses, u32, u32 several) {
            resident += Shape::TOKENS == 1 ? __popc(hits) : warp_sum(hits >> lane & 1 ? __popc(tokens[expert]) : 0);
            missed += __popc(misses), shared += __popc(several);
        });
        // The host tells which spare an expert went to by counting, so none may be passed over.
        const u32 spares = __ffs(ballot(lane >= SPARES || !directory.spares[lane % SPARES])) - 1;
        const u32 allowed = min(spares, (u32)orders.by_link[min(missed, (u32)sizeof(orders.by_link) - 1)]);
        u32 for_shared = min(shared, allowed), for_others = allowed - for_shared;
        const auto take = [&](u32 lanes, u32& left) {
            const u32 taken = ballot(lanes >> lane & 1 && __popc(lanes & below) < left);
            return left -= __popc(taken), taken;
        };
        each_expert([&](u32 expert, u32 hits, u32, u32 fetchable, u32 several) {
            const u32 taken = take(several, for_shared) | take(fetchable & ~several, for_others);
            const u32 turn = fetched + __popc(taken & below);
            Job job{directory.slots[expert], choices[expert], (u16)expert, (u16)tokens[expert]};
            const u32 wanting = hits >> lane & 1 ? job.tokens : 0;
            const u32 upto = Shape::TOKENS == 1 ? __popc(hits & below) + wanting : warp_prefix_sum(__popc(wanting));
            NO_UNROLL for (u32 left = wanting; left; left &= left - 1) {
                out->jobs[placed + upto - __popc(left)] = {job.slot, job.choices, job.expert, (u16)(left & -left)};
            }
            if (taken >> lane & 1) {
                job.slot = directory.spares[turn], out->jobs[resident + turn] = job;
                atomic_or(tokens + expert, FETCHED);
            }
            placed += shuffle(upto, WARP - 1), fetched += __popc(taken);
        });
        if (lane == 0) out->resident = resident, out->all = resident + fetched, out->needs_cpu = missed > fetched;
    }
};

// By one block. `rank` and `weights` have rows of their strides.
template <class Shape, u32 THREADS, u32 RANK_STRIDE, u32 WEIGHTS_STRIDE>
DEVICE void route_tokens(const Exchange<Shape>& io, u32 tokens, const float* rank, const float* weights, const float* scales) {
    constexpr u32 USED = Shape::USED;
    auto& own = *dynamic_shared<Routing<Shape>>();
    const u32 warp = uniform_warp_index(), lane = lane_index();
    dependent_release();
    if (scales) prefetch_floats((u64)scales, Shape::COUNT);
    for (u32 i = threadIdx.x; i < sizeof(own.directory) / 8; i += THREADS) {
        ((u64*)&own.directory)[i] = ((const u64*)io.directory)[i];
    }
    for (u32 i = threadIdx.x; i < Shape::COUNT; i += THREADS) own.tokens[i] = own.choices[i] = 0;
    if (threadIdx.x < sizeof(Orders) / 4) ((u32*)&own.orders)[threadIdx.x] = ((const u32*)io.orders)[threadIdx.x];
    __syncthreads();
    dependent_wait();

    NO_UNROLL for (u32 token = warp; token < tokens; token += THREADS / WARP) {
        const float *own_rank = rank + token * RANK_STRIDE, *own_weights = weights + token * WEIGHTS_STRIDE;
        const Choice choice = route<Shape::COUNT, USED, Shape::MIXING>(own_rank, own_weights, scales);
        if (lane >= USED) continue;
        own.chosen[token * USED + lane] = choice;
        atomic_or(own.tokens + choice.expert, 1u << token), atomic_or(own.choices + choice.expert, lane << 4 * token);
    }
    __syncthreads();
    if (warp == 0) own.make_jobs(tokens * USED, io.jobs);
    __syncthreads();
    NO_UNROLL for (u32 token = warp; token < tokens; token += THREADS / WARP) {
        const auto [expert, factor] = own.chosen[token * USED + min(lane, USED - 1)];
        const bool fetched = own.tokens[expert] & own.FETCHED, missed = !fetched && !own.directory.slots[expert];
        if (lane < USED) io.jobs->choices[token * USED + lane] = {expert, missed ? 0.f : factor};
        if (!own.orders.ticket) continue;
        Post* post = io.posts + token;
        const u32 on_cpu = ballot(lane < USED && missed);
        const u32 on_link = ballot(lane < USED && fetched && own.is_first(token, expert));
        if (lane < USED) post->experts[lane] = expert, post->factors[lane] = factor;
        __syncwarp();
        if (lane == 0) post->on_cpu = on_cpu, post->on_link = on_link, announce(&post->ticket, own.orders.ticket);
    }
}

// A token's row as the CPU takes it, if it listens.
struct RowForCpu {
    float* row;

    DEVICE void put(u32, u32 column, Floats<4> v, bool valid) const {
        if (row && valid) store_floats(row + column, v);
    }
};

// By one block.
template <class Shape, u32 THREADS, class Row> DEVICE void prepare_token(const Exchange<Shape>& io, u32 token, Row x) {
    const u32 ticket = io.orders->ticket;
    const RowForCpu for_cpu{ticket ? io.to_cpu + token * Shape::WIDTH : nullptr};
    if constexpr (Shape::SAME_FORMAT) prepare_input<THREADS>(x, token, for_cpu, io.gate_input.from(token));
    else prepare_input<THREADS>(x, token, for_cpu, io.gate_input.from(token), io.up_input.from(token));
    if (ticket && threadIdx.x == 0) announce(&io.posts[token].row_ticket, ticket);
}
