// The input of a pass's products, where nothing bounds it.
#pragma once
#include "range.cuh"
#include "row.cuh"

// Stores a row for each block as f16, and its unit. A row that turns out too large for a unit of 1 is stored again.
template <class Row> DEVICE void store_in_units(Row row, u16* out, float* units) {
    __shared__ float peaks[ROW_THREADS / WARP];
    float* inverse = begin_row(row);
    out += (i64)blockIdx.x * Row::WIDTH;
    float peak = 0.f;
    each_of_row(row, blockIdx.x, inverse, [&](int column, auto v) {
        UNROLL for (int i = 0; i < Row::N; i++) peak = fmaxf(peak, fabsf(v[i]));
        put(out + column, v);
    });
    peaks[warp_index()] = warp_max(peak);
    __syncthreads();
    UNROLL for (float other : peaks) peak = fmaxf(peak, other);
    const int exponent = unit_exponent(peak);
    if (threadIdx.x == 0) units[blockIdx.x] = power_of_two(exponent);
    if (exponent == 0) return;
    each_of_row(row, blockIdx.x, inverse, [&](int column, auto v) { put(out + column, v * power_of_two(-exponent)); });
}
