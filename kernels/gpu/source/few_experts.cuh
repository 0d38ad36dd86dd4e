// Routed experts for a few tokens, in two kernels, with no help from the host for those that are resident.
//
// `experts_up` routes, looks the chosen experts up and computes their hidden values. Its first block posts the choices to
// the host, whose workers compute the misses meanwhile; some misses the card reads over PCIe instead. `experts_down`
// computes the rest of the card's share, waits for the host's, and sums. src/mail.rs holds these types for the host.
//
// Shape has the constants WIDTH, HIDDEN, COUNT, USED, MIXING, ACTIVATION, WARPS and SAME_FORMAT, the tiles Gate, Up and Down, and for
// those three in turn offset(i), their place in a slot, and stride(i), their spacing in the file.
#pragma once
#include "matvec.cuh"
#include "route.cuh"

// What the host says of a step.
struct Orders {
    u32 ticket;     // Marks this step's posts and answers; 0 where the host does not listen.
    u8 by_link[28]; // Of a token's n misses, the card reads by_link[n] itself.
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

// Where a layer's experts are: each one's slot or 0, and the three stacks in pinned RAM or 0.
template <int COUNT> struct Directory {
    u64 slots[COUNT], stacks[3];
};

// What the first kernel tells the second of a choice.
struct Pick {
    const u8* down; // Null where the CPU has it.
    float factor, pad;
};

struct Exchange {
    const Orders* orders;
    Post* posts;
    Answer* answer;
    float *to_cpu, *from_cpu; // [token][WIDTH], mapped
    Pick* picks;              // [token][USED]
    float* hidden;            // [token][USED][HIDDEN]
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

// Block 0 posts; the others each take a run of rows of one choice. blockIdx.y is the token.
template <class Shape, class Row>
DEVICE void experts_up(int block, const Directory<Shape::COUNT>* stored, Exchange io, const float* rank, const float* weights, Row x) {
    using Gate = typename Shape::Gate;
    using Up = typename Shape::Up;
    using GateIn = Input<typename Gate::Format, Shape::WIDTH, 1>;
    using UpIn = Input<typename Up::Format, Shape::WIDTH, 1>;
    constexpr int HALF = Shape::WARPS / 2, THREADS = Shape::WARPS * WARP, RUNS = ceil_div(Shape::HIDDEN, Gate::ROWS);
    constexpr bool SAME = Shape::SAME_FORMAT;
    const int token = blockIdx.y, choice = (block + RUNS - 1) / RUNS - 1, run = (block + RUNS - 1) % RUNS;
    const int first_row = run * Gate::ROWS, rows = min(Gate::ROWS, Shape::HIDDEN - first_row);

    Shared shared;
    u8* gate_rings = shared.take(HALF * Gate::STAGES * Gate::STAGE);
    u8* up_rings = shared.take(HALF * Up::STAGES * Up::STAGE);
    const GateIn gate_input{shared.take(GateIn::BYTES)};
    const UpIn up_input{SAME ? gate_input.base : shared.take(UpIn::BYTES)};
    float* gates = shared.take<float>(Gate::CHUNKS * Gate::ROWS);
    float* ups = shared.take<float>(Up::CHUNKS * Up::ROWS);
    float* inverse = shared.take<float>(Row::NORMS);
    auto* directory = shared.take<Directory<Shape::COUNT>>(1);
    Orders* orders = shared.take<Orders>(1);
    u64* found = shared.take<u64>(4);

    dependent_release();
    x.prefetch();
    for (int i = threadIdx.x; i < Shape::COUNT + 3; i += THREADS) ((u64*)directory)[i] = ((const u64*)stored)[i];
    if (threadIdx.x < sizeof(Orders) / 4) ((u32*)orders)[threadIdx.x] = ((const u32*)io.orders)[threadIdx.x];
    __syncthreads();
    dependent_wait();

    // The last warp routes while the first ones find the input's norms.
    if (warp_index() == Shape::WARPS - 1) {
        const int lane = lane_index();
        const Choice own = route<Shape::COUNT, Shape::USED, Shape::MIXING>(rank, weights);
        const u64 slot = directory->slots[own.expert];
        const u32 missed = ballot(lane < Shape::USED && !slot);
        const int by_link = directory->stacks[0] ? orders->by_link[__popc(missed)] : 0;
        const u32 on_link = ballot((missed >> lane & 1) && __popc(missed >> lane) <= by_link), on_cpu = missed & ~on_link;
        u64 matrices[3];
        UNROLL for (int i = 0; i < 3; i++) {
            matrices[i] = slot ? slot + Shape::offset(i) : on_link >> lane & 1 ? directory->stacks[i] + own.expert * Shape::stride(i) : 0;
            if (lane == choice) found[i] = matrices[i];
        }
        if (lane == max(choice, 0)) found[3] = block == 0 ? on_cpu : slot;
        if (block == 0 && lane < Shape::USED) {
            io.picks[token * Shape::USED + lane] = {(const u8*)matrices[2], own.factor};
            if (orders->ticket) {
                Post* post = io.posts + token;
                post->experts[lane] = own.expert, post->factors[lane] = own.factor;
                if (lane == 0) post->on_cpu = on_cpu, post->on_link = on_link;
            }
        }
    }
    x.prepare(inverse, token, 1);
    __syncthreads();

    if (block == 0) {
        if (!orders->ticket) return;
        for (int column = threadIdx.x * 4; found[3] && column < Shape::WIDTH; column += THREADS * 4) {
            put(io.to_cpu + token * Shape::WIDTH + column, four(x, token, column));
        }
        __syncthreads();
        if (threadIdx.x == 0) announce(io.posts + token, orders->ticket);
        return;
    }
    if (!found[0]) return;

    const bool is_gate = warp_index() < HALF;
    const u8* gate_rows = (const u8*)found[0] + first_row * Gate::Format::bytes(Shape::WIDTH);
    const u8* up_rows = (const u8*)found[1] + first_row * Up::Format::bytes(Shape::WIDTH);
    const u8* own_rows = is_gate ? gate_rows : up_rows;
    const auto gate = stream_of<Gate, HALF>(is_gate ? gate_rings : up_rings, rows, [=](int) { return own_rows; });
    const auto up = stream_of<Up, HALF>(up_rings, rows, [=](int) { return up_rows; });
    if (SAME || is_gate) gate.start();
    else up.start();
    if (Gate::PREFETCH && found[3]) {
        constexpr int DOWN_BYTES = Shape::WIDTH * Shape::Down::Format::bytes(Shape::HIDDEN), SHARE = ceil_div(DOWN_BYTES, RUNS);
        prefetch_ahead(gate_rows, rows * Gate::Format::bytes(Shape::WIDTH));
        prefetch_ahead(up_rows, rows * Up::Format::bytes(Shape::WIDTH));
        prefetch_ahead((const u8*)found[2] + run * SHARE, min(SHARE, DOWN_BYTES - run * SHARE));
    }

    const auto values = [&](int, int column) { return four(x, token, column); };
    fill<Shape::WIDTH, THREADS>(gate_input, 1, values);
    if constexpr (!SAME) fill<Shape::WIDTH, THREADS>(up_input, 1, values);
    if (SAME || is_gate) gate.template run<1>(gate_input, 1, is_gate ? gates : ups);
    else up.template run<1>(up_input, 1, ups);
    __syncthreads();
    float* hidden = io.hidden + (token * Shape::USED + choice) * Shape::HIDDEN + first_row;
    for (int row = threadIdx.x; row < rows; row += THREADS) {
        hidden[row] = apply<Shape::ACTIVATION>(result<Gate>(gates, 0, row)) * result<Up>(ups, 0, row);
    }
}

// Each block takes the same run of rows of all of a token's choices. blockIdx.y is the token.
template <class Shape, class End> DEVICE void experts_down(Exchange io, End end) {
    using Down = typename Shape::Down;
    using In = Input<typename Down::Format, Shape::HIDDEN, Shape::USED>;
    constexpr int THREADS = Shape::WARPS * WARP;
    const int token = blockIdx.y, first_row = blockIdx.x * Down::ROWS, rows = min(Down::ROWS, Shape::WIDTH - first_row);
    const Pick* picks = io.picks + token * Shape::USED;

    Shared shared;
    const auto stream = stream_of<Down, Shape::WARPS, Shape::USED>(
        shared.take(Shape::WARPS * Down::STAGES * Down::STAGE), rows, [=](int choice) {
            const u8* down = picks[choice].down;
            return down ? down + first_row * Down::Format::bytes(Shape::HIDDEN) : nullptr;
        });
    const In input{shared.take(In::BYTES)};
    float* partials = shared.take<float>(Shape::USED * Down::CHUNKS * Down::ROWS);

    dependent_release();
    end.prefetch();
    const u32 ticket = io.orders->ticket;
    dependent_wait();

    const bool needs_cpu = ballot(lane_index() < Shape::USED && !picks[min(lane_index(), Shape::USED - 1)].down);
    stream.start();
    fill<Shape::HIDDEN, THREADS>(input, Shape::USED, [&](int choice, int column) {
        return *(const Floats<4>*)(io.hidden + (token * Shape::USED + choice) * Shape::HIDDEN + column);
    });
    stream.template run<1>(input, 1, partials);
    if (needs_cpu && threadIdx.x == 0) await(io.answer, ticket, PATIENCE_NS);
    __syncthreads();
    for (int row = threadIdx.x; row < rows; row += THREADS) {
        float sum = needs_cpu ? load_volatile(io.from_cpu + token * Shape::WIDTH + first_row + row) : 0.f;
        UNROLL for (int choice = 0; choice < Shape::USED; choice++) {
            if (picks[choice].down) sum = fmaf(picks[choice].factor, result<Down>(partials, choice, row), sum);
        }
        end(token, first_row + row, Floats<1>{sum});
    }
}
