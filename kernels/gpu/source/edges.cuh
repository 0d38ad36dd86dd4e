// The two ends of a step. They read and write mapped memory, so a step needs no copy engine, which may be busy with experts.
#pragma once
#include "formats.cuh"
#include "row.cuh"

// Heads the description of a step in mapped memory. After it come `words` words, to be copied as they are, and then
// `patches` pairs of an address and the word to store there.
struct Delivery {
    u64 words, patches;
};

// By `blocks` blocks.
DEVICE void deliver(const Delivery* from, u64* to, int block, int blocks) {
    // Reads of one line of mapped memory take turns, so one thread makes this one.
    __shared__ Delivery delivery;
    if (threadIdx.x == 0) delivery = *from;
    __syncthreads();
    const u64 *words = (const u64*)(from + 1), *patches = words + delivery.words;
    for (u64 i = block * blockDim.x + threadIdx.x; i < delivery.words + delivery.patches; i += blocks * blockDim.x) {
        if (i < delivery.words) to[i] = words[i];
        else *(u64*)patches[2 * (i - delivery.words)] = patches[2 * (i - delivery.words) + 1];
    }
}

// Decodes one token's row of K values by a block. The stored rows start at multiples of 16 bytes.
template <class F, int K> DEVICE void unpack_row(const u8* rows, float* out, i64 token) {
    constexpr int PIECES = ceil_div(F::bytes(K), 16);
    const u8* row = rows + token * PIECES * 16;
    out += token * K;
    if constexpr (F::IS_FLOAT) {
        for (int i = threadIdx.x; i < K / 8; i += blockDim.x) {
            const Eight values = F::decode(row, i);
            UNROLL for (int j = 0; j < 8; j++) out[8 * i + j] = values.x[j];
        }
    } else {
        __shared__ uint4 staged[PIECES + 1];
        for (int i = threadIdx.x; i < PIECES; i += blockDim.x) staged[i] = ((const uint4*)row)[i];
        __syncthreads();
        for (int g = threadIdx.x; g < K / 32; g += blockDim.x) {
            each_four<F, K>((const u8*)staged, g, [&](int i, Floats<4> v) { put(out + 32 * g + 4 * i, v); });
        }
    }
}

// Hands the host the maximum of RUN logits of row blockIdx.y, which is NaN if one of them is, and if COPIES the logits too.
// A thread for each.
template <int VOCABULARY, int RUN, bool COPIES> DEVICE void publish_logits(const float* logits, float* values, float* maxima) {
    __shared__ int keys[RUN / WARP];
    const int column = blockIdx.x * RUN + threadIdx.x, index = blockIdx.y * VOCABULARY + min(column, VOCABULARY - 1);
    const auto flip = [](int bits) { return bits ^ (bits >> 31 & 0x7fffffff); };
    dependent_wait();
    const float value = logits[index];
    if (COPIES && column < VOCABULARY) values[index] = value;
    int key = warp_max(value != value ? 0x7fffffff : flip(__float_as_uint(value)));
    if (lane_index() == 0) keys[warp_index()] = key;
    __syncthreads();
    if (threadIdx.x > 0) return;
    UNROLL for (int i = 1; i < RUN / WARP; i++) key = max(key, keys[i]);
    maxima[blockIdx.y * gridDim.x + blockIdx.x] = __uint_as_float(flip(key));
}
