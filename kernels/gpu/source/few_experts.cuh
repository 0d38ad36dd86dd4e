// Routed experts for a few tokens, in two kernels, with no help from the host for those that are resident.
//
// `experts_up` routes, looks the chosen experts up and computes their hidden values. Its first block posts the choices to
// the host, whose workers compute the misses meanwhile; some misses the card fetches over PCIe into spare slots. `experts_down`
// computes the rest of the card's share, waits for the host's, and sums. src/mail.rs holds these types for the host.
//
// Shape has the constants WIDTH, HIDDEN, COUNT, USED, MIXING, BIASED and SAME_FORMAT, the type Activate, the tiles Gate,
// Up and Down, and for those three in turn offset(i), their place in a slot, and stride(i), their spacing in the file.
#pragma once
#include "matvec.cuh"
#include "route.cuh"

// What the host says of a step.
struct Orders {
    u32 ticket;     // Marks this step's posts and answers; 0 where the host does not listen.
    u8 spares;      // For each token.
    u8 by_link[27]; // Of a token's n misses, the card reads by_link[n] itself.
};

// One token's choices in one layer, in mapped memory.
struct Post {
    u32 ticket;
    u16 on_cpu, on_link; // Bit i stands for choice i.
    u16 experts[16];
    float factors[16];
    u32 pad[6];
};

// The host's word in one layer, in mapped memory.
struct Answer {
    u32 ticket;
    u32 late; // Set by a kernel that gave up waiting.
};

// Where a layer's experts are: each one's slot or 0, the three stacks in RAM and how many of their first experts
// are pinned, and empty slots or 0.
template <int COUNT> struct Directory {
    u64 slots[COUNT], stacks[3], pinned, spares[8];
};

// What the first kernel tells the second of a choice.
struct Pick {
    const u8* down; // Null where the CPU has it.
    float factor;
    u32 expert;
};

// A block's choice.
struct Job {
    u64 slot; // 0 for no work
    u32 expert;
    u32 missed; // Whether it has to be fetched first; for block 0, the CPU's choices.
};

struct Exchange {
    const Orders* orders;
    Post* posts;
    Answer* answer;
    u32* relay;               // On the card: the ticket that a block asks the host for, and the one it got
    float *to_cpu, *from_cpu; // [token][WIDTH], mapped
    Pick* picks;              // [token][USED]
    float* hidden;            // [token][USED][HIDDEN]
    const float* biases[3];   // Of gate, up and down, if BIASED
};

// Windows resets a card whose kernel runs for two seconds.
constexpr u64 PATIENCE_NS = 1'500'000'000;

DEVICE void await(Answer* answer, u32 ticket, u64 patience) {
    for (const u64 start = nanoseconds(); load_volatile(&answer->ticket) != ticket;) {
        if (nanoseconds() - start > patience) return store_volatile(&answer->late, 1u);
    }
    fence_device();
}

DEVICE void announce(Post* post, u32 ticket) {
    fence_system();
    store_volatile(&post->ticket, ticket);
}

// Copies the bytes from `start` to `end` by the whole block, rounded outward to multiples of 16.
template <u32 THREADS> DEVICE void fetch(u64 to, u64 from, u32 start, u32 end) {
    constexpr u32 BATCH = 4;
    NO_UNROLL for (u32 first = start / 16 + threadIdx.x; 16 * first < end; first += BATCH * THREADS) {
        uint4 bytes[BATCH];
        UNROLL for (u32 i = 0; i < BATCH; i++) {
            if (16 * (first + i * THREADS) < end) bytes[i] = ((const uint4*)from)[first + i * THREADS];
        }
        UNROLL for (u32 i = 0; i < BATCH; i++) {
            if (16 * (first + i * THREADS) < end) ((uint4*)to)[first + i * THREADS] = bytes[i];
        }
    }
}

// Blocks launched one for each multiprocessor, with blockIdx.y as the token. Block 0 posts, and the next ones each take a
// run of rows of one choice. `begin_aside(shared)` makes the block's part of a product that the routing does not need,
// which is computed while the experts' weights are on their way.
template <class Shape, class Row, class Aside>
DEVICE void experts_up(u32 block, const Directory<Shape::COUNT>* stored, Exchange io, const float* rank, const float* weights,
                       const float* scales, Row x, Aside begin_aside) {
    using Gate = Stream<typename Shape::Gate, 1>;
    using Up = Stream<typename Shape::Up, 1>;
    constexpr u32 HALF = Gate::WARPS, THREADS = 2 * HALF * WARP, ROWS = Shape::Gate::ROWS, RUNS = ceil_div(Shape::HIDDEN, ROWS);
    constexpr bool SAME = Shape::SAME_FORMAT;
    const u32 token = blockIdx.y, warp = uniform_warp_index(), lane = lane_index();
    const u32 choice = block ? (block - 1) / RUNS : Shape::USED, run = (block - 1) % RUNS;
    const u32 first_row = run * ROWS, rows = min(ROWS, Shape::HIDDEN - first_row);

    Shared shared;
    u8* rings[] = {shared.take(Gate::RINGS), shared.take(Up::RINGS)};
    float* partials[] = {shared.take<float>(Gate::PARTIALS), shared.take<float>(Up::PARTIALS)};
    const typename Gate::Any gate_input{shared.take(Gate::Any::BYTES)};
    const typename Up::Any up_input{SAME ? gate_input.base : shared.take(Up::Any::BYTES)};
    float* inverse = shared.take<float>(Row::NORMS);
    auto* directory = shared.take<Directory<Shape::COUNT>>(1);
    Orders* orders = shared.take<Orders>(1);
    Job* job = shared.take<Job>(1);

    dependent_release();
    x.prefetch();
    auto aside = begin_aside(shared);
    for (u32 i = threadIdx.x; i < sizeof(*directory) / 8; i += THREADS) ((u64*)directory)[i] = ((const u64*)stored)[i];
    if (threadIdx.x < sizeof(Orders) / 4) ((u32*)orders)[threadIdx.x] = ((const u32*)io.orders)[threadIdx.x];
    if (threadIdx.x == 0) *job = {};
    __syncthreads();
    dependent_wait();

    if (warp == 0) {
        const Choice own = route<Shape::COUNT, Shape::USED, Shape::MIXING>(rank, weights, scales);
        u64 slot = directory->slots[own.expert];
        const u32 missed = ballot(lane < Shape::USED && !slot), fetchable = missed & ballot(own.expert < directory->pinned);
        const u32 turn = __popc(fetchable & ((1u << lane) - 1));
        const bool tries = (fetchable >> lane & 1) && turn < orders->by_link[__popc(missed)];
        // The host tells which spare a choice went to by counting, so none may be passed over.
        const u64 spare = tries ? directory->spares[token * orders->spares + turn] : 0;
        const u32 lacking = ballot(tries && !spare), on_link = ballot(spare) & ((lacking & -lacking) - 1);
        if (on_link >> lane & 1) slot = spare;
        if (lane == choice && choice < Shape::USED) *job = {slot, (u32)own.expert, on_link >> lane & 1};
        if (block == 0 && lane < Shape::USED) {
            io.picks[token * Shape::USED + lane] = {slot ? (const u8*)slot + Shape::offset(2) : nullptr, own.factor, (u32)own.expert};
            if (orders->ticket) {
                Post* post = io.posts + token;
                post->experts[lane] = own.expert, post->factors[lane] = own.factor;
                if (lane == 0) post->on_cpu = job->missed = missed & ~on_link, post->on_link = on_link;
            }
        }
    } else {
        x.warm(token, (threadIdx.x - WARP) * 32);
    }
    __syncthreads();

    const u64 slot = job->slot;
    const bool is_gate = warp < HALF, works = slot;
    constexpr u32 DOWN_BYTES = Shape::WIDTH * Stream<typename Shape::Down, 1>::ROW_BYTES, DOWN_SHARE = ceil_div(DOWN_BYTES, 128 * RUNS) * 128;
    const u32 down_start = min(run * DOWN_SHARE, DOWN_BYTES), down_end = min(down_start + DOWN_SHARE, DOWN_BYTES);
    if (works && job->missed) {
        NO_UNROLL for (int i = 0; i < 3; i++) {
            const u32 bytes = i == 0 ? Gate::ROW_BYTES : Up::ROW_BYTES;
            fetch<THREADS>(slot + Shape::offset(i), directory->stacks[i] + job->expert * Shape::stride(i),
                           i == 2 ? down_start : first_row * bytes, i == 2 ? down_end : (first_row + rows) * bytes);
        }
        __syncthreads();
    }
    const u8* gate_rows = (const u8*)slot + Shape::offset(0) + first_row * Gate::ROW_BYTES;
    const u8* up_rows = (const u8*)slot + Shape::offset(1) + first_row * Up::ROW_BYTES;
    const Up up{rings[1], partials[1], warp - HALF, up_rows, rows};
    const Gate gate = is_gate ? Gate{rings[0], partials[0], warp, gate_rows, rows} : Gate{up.rings, up.partials, up.warp, up_rows, rows};
    const auto values = [&](u32, u32 column) { return four(x, token, column); };
    // The product aside has long had its first copies.
    copy_wait();
    if (works) {
        if (SAME || is_gate) gate.start();
        else up.start();
    }
    if (works || job->missed) x.template prepare<THREADS>(inverse, token, 1);
    if (block == 0 && orders->ticket) {
        for (u32 column = threadIdx.x * 4; job->missed && column < Shape::WIDTH; column += THREADS * 4) {
            put(io.to_cpu + token * Shape::WIDTH + column, values(0, column));
        }
        __syncthreads();
        if (threadIdx.x == 0) announce(io.posts + token, orders->ticket);
    }
    if (works) {
        fill<Shape::WIDTH, THREADS, 1>(gate_input, 1, values);
        if constexpr (!SAME) fill<Shape::WIDTH, THREADS, 1>(up_input, 1, values);
    }
    if constexpr (!decltype(aside)::REFILLS) aside.template finish<true>(1);
    if (works) {
        if (SAME || is_gate) gate.run(gate_input, 0, 1);
        else up.run(up_input, 0, 1);
        __syncthreads();
        float* hidden = io.hidden + (token * Shape::USED + choice) * Shape::HIDDEN + first_row;
        NO_UNROLL for (u32 row = threadIdx.x; row < rows; row += THREADS) {
            const auto with_bias = [&](int i, float product) {
                return biased<Shape::BIASED, Shape::HIDDEN>(product, io.biases[i], job->expert, first_row + row);
            };
            hidden[row] = Shape::Activate::of(with_bias(0, Gate::result(partials[0], 0, row)),
                                              with_bias(1, Up::result(partials[1], 0, row)));
        }
    }
    if constexpr (decltype(aside)::REFILLS) aside.finish(1);
}

// By one thread of each block. Reads of one line of mapped memory take turns, a round trip each, so only the first block
// to come asks the host, and the others watch it.
DEVICE void await_cpu(Exchange io, u32 ticket) {
    if (atomic_exchange(io.relay, ticket) != ticket) {
        await(io.answer, ticket, PATIENCE_NS);
        store_volatile(io.relay + 1, ticket);
    }
    while (load_volatile(io.relay + 1) != ticket) {}
}

// Each block takes the same run of rows of all of a token's choices, with some warps for each. blockIdx.y is the token.
template <class Shape, class End> DEVICE void experts_down(Exchange io, End end) {
    using Down = Stream<typename Shape::Down, 1>;
    using In = Input<typename Down::F, Shape::HIDDEN, Shape::USED>;
    constexpr u32 THREADS = Shape::USED * Down::WARPS * WARP, ROWS = Shape::Down::ROWS;
    const u32 token = blockIdx.y, warp = uniform_warp_index(), choice = warp / Down::WARPS;
    const u32 first_row = blockIdx.x * ROWS, rows = max(min((int)ROWS, Shape::WIDTH - (int)first_row), 0);

    Shared shared;
    u8* rings = shared.take(Shape::USED * Down::RINGS);
    float* partials = shared.take<float>(Shape::USED * Down::PARTIALS);
    const In input{shared.take(In::BYTES)};
    // Zero where the CPU has the choice.
    float* factors = shared.take<float>(Shape::USED);

    dependent_release();
    end.prefetch();
    const u32 ticket = io.orders->ticket;
    dependent_wait();
    if (rows == 0) return;

    const Pick pick = io.picks[token * Shape::USED + min(lane_index(), Shape::USED - 1)];
    if (threadIdx.x < Shape::USED) factors[threadIdx.x] = pick.down ? pick.factor : 0.f;
    const bool needs_cpu = ballot(!pick.down);
    const u8* down = io.picks[token * Shape::USED + choice].down;
    const Down stream{rings + choice * Down::RINGS, partials + choice * Down::PARTIALS, warp % Down::WARPS,
                      down + first_row * Down::ROW_BYTES, down ? rows : 0};
    // Loads that do not need the picks go first, so that all of them wait together.
    end.warm(token, first_row);
    if (threadIdx.x * 32 < Shape::USED * Shape::HIDDEN) warm((u64)io.hidden, token * Shape::USED * Shape::HIDDEN + threadIdx.x * 32);
    stream.start();
    fill<Shape::HIDDEN, THREADS, Shape::USED>(input, Shape::USED, [&](u32 choice, u32 column) {
        return load<4>((u64)io.hidden, (token * Shape::USED + choice) * Shape::HIDDEN + column);
    });
    if (stream.rows) stream.run(input, choice, 1);
    if (needs_cpu && threadIdx.x == 0) await_cpu(io, ticket);
    __syncthreads();
    NO_UNROLL for (u32 row = threadIdx.x; row < rows; row += THREADS) {
        const float from_cpu = needs_cpu ? load_volatile(io.from_cpu + token * Shape::WIDTH + first_row + row) : 0.f;
        float sum = 0.f;
        UNROLL for (u32 i = 0; i < Shape::USED; i++) {
            if (factors[i] == 0.f) continue;
            const float product = Down::result(partials + i * Down::PARTIALS, 0, row);
            const u32 expert = io.picks[token * Shape::USED + i].expert, at = first_row + row;
            sum = fmaf(factors[i], biased<Shape::BIASED, Shape::WIDTH>(product, io.biases[2], expert, at), sum);
        }
        end(token, first_row + row, Floats<1>{sum + from_cpu});
    }
}
