// Rows whose values may be too large for f16 are stored in a unit of their own: a power of two, which costs no
// precision, and by which their products are multiplied again.
#pragma once

constexpr float LARGEST_HALF = 65504.f;

DEVICE float power_of_two(int exponent) { return __uint_as_float((127 + exponent) << 23); }

// The exponent of the unit for a row with this largest magnitude.
DEVICE int unit_exponent(float largest) {
    return largest > LARGEST_HALF ? (int)(__float_as_uint(largest) >> 23) - 127 - 14 : 0;
}
