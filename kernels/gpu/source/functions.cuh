// The functions of one value, as `hearth_quant::Function` defines them.
#pragma once

enum class Function { Sigmoid, Silu, Gelu, Softplus, Tanh };

DEVICE float sigmoid(float x) { return fast_reciprocal(1.f + fast_exp(-x)); }

template <Function F> DEVICE float apply(float x) {
    if constexpr (F == Function::Sigmoid) return sigmoid(x);
    else if constexpr (F == Function::Silu) return x * sigmoid(x);
    else if constexpr (F == Function::Gelu) return x * sigmoid(1.5957691216f * x * fmaf(0.044715f * x, x, 1.f));
    else if constexpr (F == Function::Softplus) return fmaxf(x, 0.f) + log1pf(fast_exp(-fabsf(x)));
    else return tanhf(x);
}
