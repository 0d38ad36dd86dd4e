// The jobs of few_routes.cuh, in two kernels.
//
// `experts_up` computes hidden values, and fetches over PCIe the experts that go to spare slots. `experts_down` computes
// the rest of the card's share, waits for the host's, and sums.
#pragma once
#include "few_routes.cuh"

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

// Fetches a run's rows of gate and up, and its share of down.
template <class Shape, u32 THREADS> DEVICE void fetch_run(const Exchange<Shape>& io, const Job& job, u32 run) {
    constexpr u32 ROWS = Shape::Gate::ROWS, DOWN = Shape::WIDTH * Stream<typename Shape::Down>::ROW_BYTES;
    NO_UNROLL for (int i = 0; i < 3; i++) {
        const u32 row = i == 0 ? Stream<typename Shape::Gate>::ROW_BYTES : Stream<typename Shape::Up>::ROW_BYTES;
        const u32 all = i == 2 ? DOWN : Shape::HIDDEN * row;
        const u32 share = i == 2 ? ceil_div(DOWN, 128 * ceil_div(Shape::HIDDEN, ROWS)) * 128 : ROWS * row;
        const u64 from = io.directory->stacks[i] + job.expert * Shape::stride(i);
        fetch<THREADS>(job.slot + Shape::offset(i), from, min(run * share, all), min((run + 1) * share, all));
    }
    __syncthreads();
}

template <class Shape> DEVICE u32 pair_of(const Job& job, u32 token) {
    return token * Shape::USED + (job.choices >> 4 * token & 15);
}

// Several tokens' rows are read again for each item, and would wait behind its weights. So they go to the
// ROOM bytes of shared memory that are left, if they fit.
template <u32 THREADS, u32 ROOM, class In> DEVICE In nearby(In input, u32 rows, u8* room) {
    return ROOM && rows * In::BYTES <= ROOM ? input.template copied<THREADS>(room, rows) : input;
}

// An item is a run of 32 rows of one job, which is what a group of hidden values needs to be rounded. Blocks take items in
// turn, with half of their warps on gate and half on up. Those that fetch have no others, which would wait for the link.
template <class Shape, u32 ROOM> DEVICE void experts_up(const Exchange<Shape>& io, u32 tokens) {
    using Gate = Stream<typename Shape::Gate, true>;
    using Up = Stream<typename Shape::Up, true>;
    constexpr u32 HALF = Gate::WARPS, THREADS = 2 * HALF * WARP, ROWS = 32, RUNS = ceil_div(Shape::HIDDEN, ROWS);
    constexpr u32 TOKENS = Shape::TOKENS, GATE_SUMS = TOKENS * Gate::PARTIALS, SUMS = GATE_SUMS + TOKENS * Up::PARTIALS;
    static_assert(Shape::Gate::ROWS == ROWS && 8 * TOKENS <= THREADS);
    const u32 warp = uniform_warp_index(), half = warp / HALF;
    Shared shared;
    u8 *gate_rings = shared.take(Gate::RINGS), *up_rings = shared.take(Up::RINGS);
    // One item's sums are read while the next one's are written.
    float* partials = shared.take<float>(2 * SUMS);
    Gate gate{half ? up_rings : gate_rings, nullptr, warp % HALF};
    Up up{up_rings, nullptr, warp % HALF};

    dependent_wait();
    if (threadIdx.x * 128 < sizeof(*io.jobs)) prefetch_l1((u8*)io.jobs + threadIdx.x * 128);
    if (!ROOM && warp == 1) io.gate_input.warm(0);
    const u32 resident = io.jobs->resident * RUNS, all = io.jobs->all * RUNS;
    const auto gate_input = nearby<THREADS, ROOM>(io.gate_input, tokens, shared.next);
    const u32 fetchers = min(all - resident, resident ? gridDim.x / 2 : gridDim.x), others = gridDim.x - fetchers;
    const bool fetches = blockIdx.x >= others;
    const u32 first = blockIdx.x + (fetches ? resident - others : 0);
    const u32 end = fetches ? all : resident, stride = fetches ? fetchers : others;

    NO_UNROLL for (u32 item = first, side = 0; item < end; item += stride, side ^= 1) {
        // Only now, so that `experts_down` can read the jobs before its own wait, and its first weights hold up few others.
        if (item + stride >= end) dependent_release();
        // Read again after the barrier, as there is no register to spare.
        const Job& job = io.jobs->jobs[item / RUNS];
        float* sums = partials + side * SUMS;
        const auto multiply = [&](auto& stream, auto input) {
            const auto rows_of = [&](u64 slot, u32 run) {
                const u32 offset = (half ? Shape::offset(1) : Shape::offset(0)) + run * ROWS * stream.ROW_BYTES;
                return Rows{(const u8*)slot + offset, min(ROWS, Shape::HIDDEN - run * ROWS)};
            };
            const u32 next = item + stride;
            const Rows follow = !fetches && next < end ? rows_of(io.jobs->jobs[next / RUNS].slot, next % RUNS) : Rows{};
            if (fetches || item == first) stream.start(rows_of(job.slot, item % RUNS));
            stream.partials = sums + half * GATE_SUMS;
            stream.template run_each<TOKENS>(input, job.tokens, follow, [](u32 token) { return token; });
        };
        if (fetches) fetch_run<Shape, THREADS>(io, job, item % RUNS);
        if (Shape::SAME_FORMAT || !half) multiply(gate, gate_input);
        else multiply(up, io.up_input);
        __syncthreads();
        if (warp * WARP >= 8 * TOKENS) continue;

        const u32 token = threadIdx.x / 8 % TOKENS, own = threadIdx.x % 8 * 4, column = item % RUNS * ROWS + own;
        const bool valid = threadIdx.x < 8 * TOKENS && job.tokens >> token & 1 && column < Shape::HIDDEN;
        const auto activated = [&](float, int i) {
            const auto with_bias = [&](int matrix, float product) {
                return biased<Shape::BIASED, Shape::HIDDEN>(product, io.biases[matrix], job.expert, column + i);
            };
            const float gated = with_bias(0, Gate::result(sums, token, own + i));
            return Shape::Activate::of(gated, with_bias(1, Up::result(sums + GATE_SUMS, token, own + i)));
        };
        io.hidden.put(pair_of<Shape>(job, token), column, valid ? map(Floats<4>{}, activated) : Floats<4>{}, valid);
    }
}

// By one thread of each block. Reads of one line of mapped memory take turns, a round trip each, so only the first block
// to come asks the host, and the others watch it.
template <class Shape> DEVICE void await_cpu(const Exchange<Shape>& io, u32 ticket) {
    if (atomic_exchange(io.relay, ticket) != ticket) {
        await(io.answer, ticket, PATIENCE_NS);
        store_volatile(io.relay + 1, ticket);
    }
    while (load_volatile(io.relay + 1) != ticket) {}
}

// Each block takes the same run of rows of all jobs, in TEAMS of warps that take jobs in turn.
template <class Shape, u32 TEAMS, class End>
DEVICE void experts_down(const Exchange<Shape>& io, u32 tokens, End end) {
    using Down = Stream<typename Shape::Down, (TEAMS < Shape::TOKENS * Shape::USED || Shape::TOKENS > 1)>;
    constexpr u32 THREADS = TEAMS * Down::WARPS * WARP, ROWS = Shape::Down::ROWS, USED = Shape::USED;
    const u32 warp = uniform_warp_index(), team = warp / Down::WARPS;
    const u32 first_row = blockIdx.x * ROWS, rows = max(min((int)ROWS, Shape::WIDTH - (int)first_row), 0);
    Shared shared;
    u8* rings = shared.take(TEAMS * Down::RINGS) + team * Down::RINGS;
    float* partials = shared.take<float>(Shape::TOKENS * USED * Down::PARTIALS);
    auto& jobs = *shared.take<Jobs<Shape>>(1);
    Down stream{rings, partials, warp % Down::WARPS};
    const auto rows_of = [&](u32 job) {
        const u64 offset = Shape::offset(2) + first_row * Down::ROW_BYTES;
        return job < jobs.all ? Rows{(const u8*)jobs.jobs[job].slot + offset, rows} : Rows{};
    };

    dependent_release();
    if (rows == 0) return dependent_wait();
    end.prefetch();
    const u32 ticket = io.orders->ticket;
    for (u32 i = threadIdx.x; i < sizeof(jobs) / 16; i += THREADS) {
        ((float4*)&jobs)[i] = load_volatile((const float4*)io.jobs + i);
    }
    __syncthreads();
    if (team < jobs.resident) stream.start(rows_of(team));
    dependent_wait();

    if (threadIdx.x < tokens) end.warm(threadIdx.x, first_row);
    NO_UNROLL for (u32 index = team; index < jobs.all; index += TEAMS) {
        io.hidden.warm(pair_of<Shape>(jobs.jobs[index], __ffs(jobs.jobs[index].tokens) - 1));
    }
    if (team >= jobs.resident) stream.start(rows_of(team));
    NO_UNROLL for (u32 index = team; index < jobs.all; index += TEAMS) {
        const Job job = jobs.jobs[index];
        const auto pair = [&](u32 token) { return pair_of<Shape>(job, token); };
        stream.template run_each<Shape::TOKENS>(io.hidden, job.tokens, rows_of(index + TEAMS), pair);
    }
    if (jobs.needs_cpu && threadIdx.x == 0) await_cpu(io, ticket);
    __syncthreads();
    NO_UNROLL for (u32 item = threadIdx.x; item < tokens * ROWS; item += THREADS) {
        const u32 token = Shape::TOKENS == 1 ? 0 : item / ROWS, row = item - token * ROWS, at = first_row + row;
        if (row >= rows) continue;
        const float from_cpu = jobs.needs_cpu ? load_volatile(io.from_cpu + token * Shape::WIDTH + at) : 0.f;
        float sum = 0.f;
        UNROLL for (u32 i = 0; i < USED; i++) {
            const auto [expert, factor] = jobs.choices[token * USED + i];
            if (factor == 0.f) continue;
            const float product = Down::result(partials, token * USED + i, row);
            sum = fmaf(factor, biased<Shape::BIASED, Shape::WIDTH>(product, io.biases[2], expert, at), sum);
        }
        end(token, at, Floats<1>{sum + from_cpu});
    }
}
