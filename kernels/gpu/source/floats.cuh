// A few consecutive f32 values of a row, moved by one instruction.
#pragma once

template <int N> struct alignas(4 * N) Floats {
    float x[N];
    DEVICE float& operator[](int i) { return x[i]; }
    DEVICE float operator[](int i) const { return x[i]; }
};

// `p` is a multiple of 4 · N bytes, and N is 1, 2 or 4.
template <int N> DEVICE Floats<N> load_floats(const float* p) {
    if constexpr (N == 4) {
        float4 v = *(const float4*)p;
        return {{v.x, v.y, v.z, v.w}};
    } else if constexpr (N == 2) {
        float2 v = *(const float2*)p;
        return {{v.x, v.y}};
    } else {
        return {{*p}};
    }
}

DEVICE void store_floats(float* p, Floats<4> v) { *(float4*)p = {v[0], v[1], v[2], v[3]}; }
DEVICE void store_floats(float* p, Floats<2> v) { *(float2*)p = {v[0], v[1]}; }
DEVICE void store_floats(float* p, Floats<1> v) { *p = v[0]; }
