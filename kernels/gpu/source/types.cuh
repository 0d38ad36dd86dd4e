// The integer types. Half-precision values travel as their bits: one in a u16, two in a u32 (the first in the low
// half).
#pragma once

using i8 = signed char;
using u8 = unsigned char;
using i16 = short;
using u16 = unsigned short;
using i32 = int;
using u32 = unsigned;
using i64 = long long;
using u64 = unsigned long long;
