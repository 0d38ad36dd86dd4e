// Chooses a token's experts and their factors, in one warp.
#pragma once

enum class Mixing { Softmax, Normalized, Plain };

struct Choice {
    int expert;
    float factor;
};

// A number that orders as x does, with NaN last. It is never 0.
DEVICE u32 rank_key(float x) {
    u32 bits = __float_as_uint(x + 0.f); // Makes the two zeros equal.
    return x != x ? 1 : bits ^ ((u32)((int)bits >> 31) | 0x80000000);
}

// All lanes call it with the same rows of COUNT values. Lane i < USED gets the expert with the i-th highest rank, the
// first of equals; the other lanes get expert 0 and factor 0. Whatever the ranks, the experts are valid and distinct.
// `scales` is null, or has a last factor for each expert.
template <int COUNT, int USED, Mixing MIXING> DEVICE Choice route(const float* rank, const float* weights, const float* scales) {
    static_assert(0 < USED && USED <= COUNT && USED <= WARP);
    constexpr int OWN = ceil_div(COUNT, WARP);
    const int lane = lane_index();
    u32 keys[OWN];
    UNROLL for (int i = 0; i < OWN; i++) keys[i] = i * WARP + lane < COUNT ? rank_key(rank[i * WARP + lane]) : 0;

    int expert = 0;
    UNROLL for (int place = 0; place < USED; place++) {
        u32 own = keys[0];
        UNROLL for (int i = 1; i < OWN; i++) own = max(own, keys[i]);
        u32 best = warp_max(own);
        // This search needs no other lane, so it runs while the maximum is under way.
        int first = (OWN - 1) * WARP + lane;
        UNROLL for (int i = OWN - 2; i >= 0; i--) first = keys[i] == own ? i * WARP + lane : first;
        int winner = warp_min(own == best ? first : COUNT);
        UNROLL for (int i = 0; i < OWN; i++) keys[i] = winner == i * WARP + lane ? 0 : keys[i];
        expert = lane == place ? winner : expert;
    }

    constexpr int LANES = USED <= 4 ? 4 : USED <= 8 ? 8 : USED <= 16 ? 16 : WARP;
    const bool chosen = lane < USED;
    float factor = weights[expert];
    const float scale = scales ? scales[expert] : 1.f;
    if constexpr (MIXING == Mixing::Softmax) factor = fast_exp(factor - warp_max<LANES>(chosen ? factor : -INFINITE));
    if constexpr (MIXING != Mixing::Plain) {
        float sum = warp_sum<LANES>(chosen ? factor : 0.f);
        factor = sum == 0.f ? 0.f : factor * fast_reciprocal(sum);
    }
    return {expert, chosen ? factor * scale : 0.f};
}
