// The functions of one value, as `hearth_quant::Function` defines them.
#pragma once

enum class Function { Sigmoid, Silu, Gelu, QuickGelu, Softplus, Tanh, Exp, Abs, Root };

DEVICE float sigmoid(float x) { return fast_reciprocal(1.f + fast_exp(-x)); }

template <Function F> DEVICE float apply(float x) {
    if constexpr (F == Function::Sigmoid) return sigmoid(x);
    else if constexpr (F == Function::Silu) return x * sigmoid(x);
    else if constexpr (F == Function::Gelu) return x * sigmoid(1.5957691216f * x * fmaf(0.044715f * x, x, 1.f));
    else if constexpr (F == Function::QuickGelu) return x * sigmoid(1.702f * x);
    else if constexpr (F == Function::Softplus) return fmaxf(x, 0.f) + log1pf(fast_exp(-fabsf(x)));
    else if constexpr (F == Function::Exp) return fast_exp(x);
    else if constexpr (F == Function::Abs) return fabsf(x);
    else if constexpr (F == Function::Root) return copysignf(sqrtf(fabsf(x)), x);
    else return tanhf(x);
}

// An expert's hidden value, as `hearth_quant::Activation` defines it. LIMIT and OFFSET are the bits of floats, and 0
// for none. A NaN passes the limit, so that it reaches the logits.
template <Function F, u32 LIMIT, u32 OFFSET> struct Activation {
    static DEVICE float of(float gate, float up) {
        if constexpr (LIMIT != 0) {
            const float limit = __uint_as_float(LIMIT);
            gate = gate > limit ? limit : gate;
            up = fabsf(up) > limit ? copysignf(limit, up) : up;
        }
        if constexpr (OFFSET != 0) up += __uint_as_float(OFFSET);
        return apply<F>(gate) * up;
    }
};

// What experts add to their products of ROWS rows: f32 [expert][row], if PRESENT.
template <bool PRESENT, int ROWS> DEVICE float biased(float product, const float* biases, u32 expert, u32 row) {
    if constexpr (PRESENT) return product + biases[expert * ROWS + row];
    else return product;
}
