// Keys and values in 8 bits, rounded as by `hearth_quant::kv`. A run is 16 signed bytes with an f16 scale. Runs lie in
// the order of the halves that they stand for, in groups of eight: 128 bytes of codes, then 16 of scales.
#pragma once

struct Packed {
    static constexpr u32 RUN = 16, GROUP = 8;
    static constexpr float LIMIT = 127 * 512;

    // Where a run's codes and its group's scales lie, in halves.
    static DEVICE constexpr u32 codes(u32 run) { return run / GROUP * 72 + run % GROUP * 8; }
    static DEVICE constexpr u32 scales(u32 run) { return run / GROUP * 72 + 64; }

    static DEVICE void store(u16* runs, u32 run, const float (&values)[RUN]) {
        float largest = 0;
        UNROLL for (float value : values) largest = fmaxf(largest, fabsf(value));
        const u16 scale = float_to_half(fminf(largest, LIMIT) * (1.f / 127));
        const float inverse = scale ? 1 / half_to_float(scale) : 0;
        u32 words[4] = {};
        UNROLL for (u32 i = 0; i < RUN; i++)
            words[i / 4] |= (u32)(u8)(int)rintf(fminf(fmaxf(values[i] * inverse, -127.f), 127.f)) << i % 4 * 8;
        *(uint4*)(runs + codes(run)) = {words[0], words[1], words[2], words[3]};
        runs[scales(run) + run % GROUP] = scale;
    }

    // Eight codes as halves. Under the byte 0x64, a code plus 128 is the half 1152 + code.
    static DEVICE uint4 halves(u32 low, u32 high, u16 scale) {
        auto pair = [&](u32 word, u32 selector) {
            const u32 raised = byte_perm(word ^ 0x80808080, 0x64646464, selector);
            return half2_mul(half2_sub(raised, 0x64806480), scale * 0x10001u);
        };
        return {pair(low, 0x4140), pair(low, 0x4342), pair(high, 0x4140), pair(high, 0x4342)};
    }
};

// Brings ROWS rows into shared memory as `Rows` of halves, by THREADS threads. A run's halves take two chunks. Its
// codes are copied to one and its group's scales to the other, and the same thread expands them in place. So copies are
// asynchronous as those of halves are, and take no more shared memory and no more barriers.
template <class Rows, u32 ROWS, u32 THREADS> struct PackedRows {
    static constexpr u32 RUNS = Rows::CHUNKS / 2, ALL = ROWS * RUNS;

    // Each second four of threads swap their chunks, or eight neighbours would meet in half of the banks.
    static DEVICE u32 swapped() { return threadIdx.x / 4 % 2; }

    template <class Work> static DEVICE void each(u8* rows, Work work) {
        const u32 thread = threadIdx.x % THREADS;
        _Pragma("unroll 4") for (u32 base = 0; base < ALL; base += THREADS) {
            const u32 run = base + thread, chunk = run % RUNS * 2 + swapped();
            if (ALL % THREADS && run >= ALL) break;
            work(run, rows + Rows::at(run / RUNS, chunk), rows + Rows::at(run / RUNS, chunk ^ 1));
        }
    }

    // Starts the copies. Rows from `valid` on become zero.
    static DEVICE void fetch(u8* rows, int valid, const u16* from) {
        each(rows, [&](u32 run, u8* codes, u8* scales) {
            copy_async(codes, from + Packed::codes(run), (int)(run / RUNS) < valid);
            copy_async(scales, from + Packed::scales(run), (int)(run / RUNS) < valid);
        });
        copy_commit();
    }

    // Between `copy_wait` and the barrier.
    static DEVICE void expand(u8* rows) {
        each(rows, [&](u32, u8* codes, u8* scales) {
            const uint4 words = *(uint4*)codes;
            const uint4 w = swapped() ? uint4{words.z, words.w, words.x, words.y} : words;
            const u32 pair = ((u32*)scales)[threadIdx.x % Packed::GROUP / 2];
            const u16 scale = pair >> threadIdx.x % 2 * 16;
            *(uint4*)codes = Packed::halves(w.x, w.y, scale);
            *(uint4*)scales = Packed::halves(w.z, w.w, scale);
        });
    }
};
