// The decoders of stored weights: one struct for each `Format`, and the only place on the card that knows its layout.
//
// A block format has the constants of `Blocks` and `Group decode(const u8* blocks, int g)`, which gives the g-th run of
// 32 values from a block on. A float format has `Eight decode(const u8* values, int i)` for the i-th run of 8. Neither
// reads outside the aligned words that hold its block, and neither branches on a lane's index.
#pragma once
#include "floats.cuh"
#include "tables.cuh"

// Value i is scale[i / 16] · (signed byte i of q) − min[i / 16].
struct Group {
    int q[8];
    float scale[2], min[2];
};

struct Eight {
    float x[8];
};

enum Traits { PLAIN = 0, WITH_MIN = 1, WITH_HALVES = 2 };

template <int LEN, int SIZE, int TRAITS = PLAIN> struct Blocks {
    static constexpr int VALUES = LEN, BYTES = SIZE;
    static constexpr bool IS_FLOAT = LEN == 1;
    // Without it, min is zero. With it, q is never negative.
    static constexpr bool HAS_MIN = TRAITS & WITH_MIN;
    // Whether the two halves of a group can differ in scale or min.
    static constexpr bool HAS_HALVES = TRAITS & WITH_HALVES;

    // Bytes that hold `len` values, a whole number of blocks.
    static constexpr int bytes(int len) { return len / LEN * SIZE; }
    static DEVICE const u8* block_of(const u8* blocks, u32 g) { return blocks + g / (LEN / 32) * SIZE; }
};

// Calls use(i, values) with each four values of a row's g-th run of 32, as far as its K values go.
template <class F, int K, class Use> DEVICE void each_four(const u8* row, int g, Use use) {
    if constexpr (F::IS_FLOAT) {
        UNROLL for (int i = 0; i < 8; i += 2) {
            if (32 * g + 4 * i >= K) break;
            const Eight v = F::decode(row, 4 * g + i / 2);
            use(i, Floats<4>{{v.x[0], v.x[1], v.x[2], v.x[3]}}), use(i + 1, Floats<4>{{v.x[4], v.x[5], v.x[6], v.x[7]}});
        }
    } else if (32 * g < K) {
        const Group group = F::decode(row, g);
        UNROLL for (int i = 0; i < 8; i++) {
            Floats<4> v;
            UNROLL for (int j = 0; j < 4; j++) v[j] = group.scale[i / 4] * (i8)(group.q[i] >> 8 * j) - group.min[i / 4];
            use(i, v);
        }
    }
}

namespace bits {

constexpr u32 EACH = 0x01010101;

template <int N> struct Words {
    u32 w[N];
    DEVICE u32 operator[](int i) const { return w[i]; }
};

// N words at a multiple of ALIGN bytes.
template <int N, int ALIGN> DEVICE Words<N> load(const u8* p) {
    Words<N> out;
    UNROLL for (int i = 0; i < N; i += ALIGN / 4) {
        if constexpr (ALIGN == 16) {
            uint4 v = *(const uint4*)(p + 4 * i);
            out.w[i] = v.x, out.w[i + 1] = v.y, out.w[i + 2] = v.z, out.w[i + 3] = v.w;
        } else if constexpr (ALIGN == 8) {
            uint2 v = *(const uint2*)(p + 4 * i);
            out.w[i] = v.x, out.w[i + 1] = v.y;
        } else {
            out.w[i] = *(const u32*)(p + 4 * i);
        }
    }
    return out;
}

DEVICE u32 load_u16(const u8* p) { return *(const u16*)p; }
DEVICE u32 load_pair(const u8* p) { return load_u16(p) | load_u16(p + 2) << 16; }
DEVICE float load_half(const u8* p) { return half_to_float(*(const u16*)p); }

// A block at any even address, read by aligned words: one load and one permutation for four bytes.
struct Uneven {
    const u8* base;
    u32 skew;

    DEVICE explicit Uneven(const u8* block) : skew((u32)(u64)block & 2) { base = block - skew; }
    // The N + 1 aligned words that cover N words at `offset`, a multiple of 4, or two bytes after it.
    template <int N> DEVICE Words<N + 1> around(int offset) const { return load<N + 1, 4>(base + offset); }
    // A word from two of those, counted from the block's start or from after its first half-word.
    DEVICE u32 word(u32 low, u32 high) const { return funnel_shift_right(low, high, 8 * skew); }
    DEVICE u32 word_after_half(u32 low, u32 high) const { return byte_perm(low, high, 0x5432 + 0x1111 * skew); }
    DEVICE float first_half(u32 low) const { return half_to_float((u16)(low >> 8 * skew)); }
};

// A block of an f16 scale and N words.
template <int N> struct Scaled {
    float scale;
    u32 w[N];

    DEVICE explicit Scaled(const u8* block) {
        Uneven at(block);
        Words<N + 1> raw = at.around<N>(0);
        scale = at.first_half(raw[0]);
        UNROLL for (int i = 0; i < N; i++) w[i] = at.word_after_half(raw[i], raw[i + 1]);
    }
};

DEVICE u32 rotate_right(u32 x, u32 by) { return funnel_shift_right(x, x, by); }

// The low four bits of x, one in each byte.
DEVICE u32 spread(u32 x) { return (x & 15) * 0x00204081 & EACH; }

// Word i of 32 values that are stored as 16 low nibbles and then 16 high ones, in the low or the high nibbles.
DEVICE u32 low_nibbles(const u32* w, int i) { return w[i % 4] >> (i / 4 * 4) & 15 * EACH; }
DEVICE u32 high_nibbles(const u32* w, int i) { return w[i % 4] << (4 - i / 4 * 4) & 0xf0 * EACH; }

// Codes with an offset of half their range are moved to the top of each byte, where flipping one bit takes the offset
// off. The scale makes up for the shift.
constexpr u32 SIGNS = 0x80 * EACH;

// Negates the bytes, none of them zero, that the low four bits of `signs` mark.
DEVICE u32 negate(u32 bytes, u32 signs) {
    u32 ones = spread(signs);
    return (bytes ^ ones * 255) + ones;
}

DEVICE Group uniform(float scale, float min = 0.f) { return {{}, {scale, scale}, {min, min}}; }

// The scale and min of Q4_K and Q5_K: eight pairs of six bits, in the three words after the block's two halves.
DEVICE Group six_bit_scales(const u8* block, u32 j) {
    Words<4> head = load<4, 16>(block);
    u32 pick = 0x0400 + 0x0101 * (j % 4);
    u32 first = byte_perm(head[1], head[2], pick), last = byte_perm(head[3], head[3] >> 4, pick);
    u32 pair = j < 4 ? first : (last & 0x000f000f) | (first >> 2 & 0x00300030);
    float2 unit = unpack_halves(head[0]);
    return uniform(unit.x * (int)(pair & 63), unit.y * (int)(pair >> 16 & 63));
}

// Looks 32 nibbles up in a table of 16 bytes. A permutation reaches 8, so a third one chooses between its halves.
template <u32 A, u32 B, u32 C, u32 D> DEVICE Group look_up(const u32* w, float scale) {
    Group out = uniform(scale);
    UNROLL for (int i = 0; i < 4; i++) {
        u32 index = w[i] & 0x77777777, side = (w[i] >> 1 & 0x44444444) | 0x32103210, found[2];
        UNROLL for (int h = 0; h < 2; h++) {
            u32 low = byte_perm(A, B, index >> 16 * h);
            u32 high = byte_perm(C, D, index >> 16 * h);
            found[h] = byte_perm(low, high, side >> 16 * h);
        }
        out.q[i] = byte_perm(found[0], found[1], 0x6420);
        out.q[i + 4] = byte_perm(found[0], found[1], 0x7531);
    }
    return out;
}

// Sets the i-th 8 values of a group to the bytes of `low` and `high` that the nibbles of `selectors` name.
DEVICE void select(Group& out, int i, u32 low, u32 high, u32 selectors) {
    out.q[2 * i] = byte_perm(low, high, selectors), out.q[2 * i + 1] = byte_perm(low, high, selectors >> 16);
}

// The same for an entry of a 2-bit i-quant. The products move each of the low 8 bits of `signs` to bit 2 of its nibble.
DEVICE void select_signed(Group& out, int i, u32 entry, u32 signs) {
    const u32 even = (signs & 0x55) * 0x104104 & 4 * EACH, odd = (signs & 0xaa) * 0x820820 & 0x40 * EACH;
    select(out, i, IQ2_VALUES, entry | even | odd);
}

// And for a 1-bit one, in eighths: −8, 0 or 8, less or plus one.
DEVICE void select_shifted(Group& out, int i, u32 entry, bool down) {
    select(out, i, down ? 0x07fff7 : 0x0901f9, 0, entry);
}

// Eight signs for the seven low bits: the last makes the number of negative values even.
DEVICE u32 even_signs(u32 x) { return (x & 127) | __popc(x & 127) << 7; }

// A group of a 2-bit i-quant whose halves have the scales in the two nibbles of `small`.
DEVICE Group iq2_scales(float unit, u32 small) {
    return {{}, {unit * fmaf((int)(small & 15), 0.25f, 0.125f), unit * fmaf((int)(small >> 4), 0.25f, 0.125f)}, {}};
}

template <float2 (*unpack)(u32)> DEVICE Eight widen(Words<4> pairs) {
    float2 a = unpack(pairs[0]), b = unpack(pairs[1]), c = unpack(pairs[2]), d = unpack(pairs[3]);
    return {{a.x, a.y, b.x, b.y, c.x, c.y, d.x, d.y}};
}

DEVICE Words<4> narrow(Eight values) {
    Words<4> out;
    UNROLL for (int i = 0; i < 4; i++) out.w[i] = pack_halves_saturating(values.x[2 * i], values.x[2 * i + 1]);
    return out;
}

} // namespace bits

// ---- Floats, in rows that start at a multiple of 16 bytes. `halves` gives the values of `decode` as pairs of f16.

struct F32 : Blocks<1, 4> {
    static DEVICE Eight decode(const u8* values, int i) {
        float4 a = ((const float4*)values)[2 * i], b = ((const float4*)values)[2 * i + 1];
        return {{a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w}};
    }
    static DEVICE bits::Words<4> halves(const u8* values, int i) { return bits::narrow(decode(values, i)); }
};

struct F16 : Blocks<1, 2> {
    static DEVICE Eight decode(const u8* values, int i) { return bits::widen<unpack_halves>(halves(values, i)); }
    static DEVICE bits::Words<4> halves(const u8* values, int i) { return bits::load<4, 16>(values + 16 * i); }
};

struct BF16 : Blocks<1, 2> {
    static DEVICE Eight decode(const u8* values, int i) { return bits::widen<unpack_bf16>(F16::halves(values, i)); }
    static DEVICE bits::Words<4> halves(const u8* values, int i) { return bits::narrow(decode(values, i)); }
};

// ---- Blocks of 32

// scale, 16 bytes of nibbles
struct Q4_0 : Blocks<32, 18> {
    static DEVICE Group decode(const u8* blocks, int g) {
        using namespace bits;
        Scaled<4> block(block_of(blocks, g));
        Group out = uniform(block.scale / 16);
        UNROLL for (int i = 0; i < 8; i++) out.q[i] = high_nibbles(block.w, i) ^ SIGNS;
        return out;
    }
};

// scale, offset, 16 bytes of nibbles
struct Q4_1 : Blocks<32, 20, WITH_MIN> {
    static DEVICE Group decode(const u8* blocks, int g) {
        using namespace bits;
        Words<5> block = load<5, 4>(block_of(blocks, g));
        float2 unit = unpack_halves(block[0]);
        Group out = uniform(unit.x, -unit.y);
        UNROLL for (int i = 0; i < 8; i++) out.q[i] = low_nibbles(block.w + 1, i);
        return out;
    }
};

// scale, 32 fifth bits, 16 bytes of nibbles
struct Q5_0 : Blocks<32, 22> {
    static DEVICE Group decode(const u8* blocks, int g) {
        using namespace bits;
        Scaled<5> block(block_of(blocks, g));
        Group out = uniform(block.scale / 8);
        UNROLL for (int i = 0; i < 8; i++) {
            out.q[i] = low_nibbles(block.w + 1, i) * 8 + spread(~block.w[0] >> 4 * i) * 128;
        }
        return out;
    }
};

// scale, offset, 32 fifth bits, 16 bytes of nibbles
struct Q5_1 : Blocks<32, 24, WITH_MIN> {
    static DEVICE Group decode(const u8* blocks, int g) {
        using namespace bits;
        Words<6> block = load<6, 8>(block_of(blocks, g));
        float2 unit = unpack_halves(block[0]);
        Group out = uniform(unit.x, -unit.y);
        UNROLL for (int i = 0; i < 8; i++) out.q[i] = low_nibbles(block.w + 2, i) + spread(block[1] >> 4 * i) * 16;
        return out;
    }
};

// scale, 32 bytes
struct Q8_0 : Blocks<32, 34> {
    static DEVICE Group decode(const u8* blocks, int g) {
        bits::Scaled<8> block(block_of(blocks, g));
        Group out = bits::uniform(block.scale);
        UNROLL for (int i = 0; i < 8; i++) out.q[i] = block.w[i];
        return out;
    }
};

// scale, 16 bytes of table indices
struct IQ4_NL : Blocks<32, 18> {
    static DEVICE Group decode(const u8* blocks, int g) {
        bits::Scaled<4> block(block_of(blocks, g));
        return bits::look_up<IQ4_VALUES>(block.w, block.scale);
    }
};

// the scale's exponent, 16 bytes of table indices; at any address
struct MXFP4 : Blocks<32, 17> {
    static DEVICE Group decode(const u8* blocks, int g) {
        using namespace bits;
        const u8* block = block_of(blocks, g);
        u32 skew = (u32)(u64)block & 3, w[4];
        Words<5> raw = load<5, 4>(block - skew);
        UNROLL for (int i = 0; i < 4; i++) w[i] = byte_perm(raw[i], raw[i + 1], 0x4321 + 0x1111 * skew);
        // The least exponent becomes zero instead of 2⁻¹²⁸.
        return look_up<MXFP4_VALUES>(w, 0.5f * __uint_as_float((raw[0] >> 8 * skew & 255) << 23));
    }
};

// ---- Blocks of 64

// scale, 16 bytes of two-bit codes
struct Q2_0 : Blocks<64, 18> {
    static DEVICE Group decode(const u8* blocks, int g) {
        using namespace bits;
        const u8* block = block_of(blocks, g);
        Scaled<2> codes(block + (g & 1) * 8);
        Group out = uniform(load_half(block));
        UNROLL for (int i = 0; i < 4; i++) {
            const u32 eight = codes.w[i / 2] >> i % 2 * 16;
            const u32 even = byte_perm(0x020100ff, 0, eight & 0x3333);
            const u32 odd = byte_perm(0x020100ff, 0, eight >> 2 & 0x3333);
            out.q[2 * i] = byte_perm(even, odd, 0x5140), out.q[2 * i + 1] = byte_perm(even, odd, 0x7362);
        }
        return out;
    }
};

// ---- Blocks of 256. Below, j is the group's place in its block.

// 16 bytes of scale and min nibbles, 64 bytes of two-bit codes, the units of scale and min
struct Q2_K : Blocks<256, 84, WITH_MIN | WITH_HALVES> {
    static DEVICE Group decode(const u8* blocks, int g) {
        using namespace bits;
        const u8* block = block_of(blocks, g);
        u32 j = g & 7, small = load_u16(block + 2 * j);
        Words<8> codes = load<8, 4>(block + 16 + j / 4 * 32);
        float2 unit = unpack_halves(load<1, 4>(block + 80)[0]);
        Group out;
        UNROLL for (int i = 0; i < 8; i++) out.q[i] = codes[i] >> j % 4 * 2 & 3 * EACH;
        UNROLL for (int h = 0; h < 2; h++) {
            out.scale[h] = unit.x * (int)(small >> 8 * h & 15);
            out.min[h] = unit.y * (int)(small >> (8 * h + 4) & 15);
        }
        return out;
    }
};

// 32 bytes of third bits, 64 bytes of two-bit codes, 8 and 4 bytes with 16 scales' low and high bits, their unit
struct Q3_K : Blocks<256, 110, WITH_HALVES> {
    static DEVICE Group decode(const u8* blocks, int g) {
        using namespace bits;
        const u8* block = block_of(blocks, g);
        u32 j = g & 7, top[9];
        Uneven at(block);
        Words<9> high = at.around<8>(0), low = at.around<8>(32 + j / 4 * 32);
        UNROLL for (int i = 0; i < 9; i++) {
            top[i] = (rotate_right(low[i], j % 4 * 2 - 5) & 0x60 * EACH) | (~high[i] << (7 - j) & SIGNS);
        }
        Group out = uniform(0.f);
        UNROLL for (int i = 0; i < 8; i++) out.q[i] = at.word(top[i], top[i + 1]);
        u32 small = (load_u16(block + 96 + j % 4 * 2) >> j / 4 * 4 & 0x0f0f) |
                    (load_u16(block + 104 + j % 2 * 2) >> j / 2 * 2 & 0x0303) << 4;
        float unit = load_half(block + 108) / 32;
        UNROLL for (int h = 0; h < 2; h++) out.scale[h] = unit * ((int)(small >> 8 * h & 63) - 32);
        return out;
    }
};

// 16 bytes of scales, 128 bytes of nibbles
struct Q4_K : Blocks<256, 144, WITH_MIN> {
    static DEVICE Group decode(const u8* blocks, int g) {
        using namespace bits;
        const u8* block = block_of(blocks, g);
        u32 j = g & 7;
        Words<8> low = load<8, 16>(block + 16 + j / 2 * 32);
        Group out = six_bit_scales(block, j);
        UNROLL for (int i = 0; i < 8; i++) out.q[i] = low[i] >> j % 2 * 4 & 15 * EACH;
        return out;
    }
};

// 16 bytes of scales, 32 bytes of fifth bits, 128 bytes of nibbles
struct Q5_K : Blocks<256, 176, WITH_MIN> {
    static DEVICE Group decode(const u8* blocks, int g) {
        using namespace bits;
        const u8* block = block_of(blocks, g);
        u32 j = g & 7;
        Words<8> high = load<8, 16>(block + 16), low = load<8, 16>(block + 48 + j / 2 * 32);
        Group out = six_bit_scales(block, j);
        UNROLL for (int i = 0; i < 8; i++) {
            out.q[i] = (low[i] >> j % 2 * 4 & 15 * EACH) | (rotate_right(high[i], j - 4) & 16 * EACH);
        }
        return out;
    }
};

// 128 bytes of nibbles, 64 bytes of high bit pairs, 16 signed scales, their unit
struct Q6_K : Blocks<256, 210, WITH_HALVES> {
    static DEVICE Group decode(const u8* blocks, int g) {
        using namespace bits;
        const u8* block = block_of(blocks, g);
        u32 j = g & 7, top[9];
        Uneven at(block);
        Words<9> low = at.around<8>(j / 4 * 64 + j % 2 * 32), high = at.around<8>(128 + j / 4 * 32);
        UNROLL for (int i = 0; i < 9; i++) {
            top[i] = (rotate_right(low[i], (j & 2) * 2 - 2) & 0x3c * EACH) ^ SIGNS;
            top[i] ^= high[i] * (64 >> j % 4 * 2) & 0xc0 * EACH;
        }
        Group out = uniform(0.f);
        UNROLL for (int i = 0; i < 8; i++) out.q[i] = at.word(top[i], top[i + 1]);
        u32 small = load_u16(block + 192 + 2 * j);
        float unit = load_half(block + 208) / 4;
        UNROLL for (int h = 0; h < 2; h++) out.scale[h] = unit * (int)byte_perm(small, 0, 0x8880 + 0x1111 * h);
        return out;
    }
};

// unit, 32 grid indices, and for each group a half-word of their 4 × 3 high bits, a scale and a shift
struct IQ1_S : Blocks<256, 50> {
    static DEVICE Group decode(const u8* blocks, int g) {
        using namespace bits;
        const u8* block = block_of(blocks, g);
        u32 j = g & 7, index = load_pair(block + 2 + 4 * j), rest = load_u16(block + 34 + 2 * j);
        Group out = uniform(load_half(block) * fmaf((int)(rest >> 12 & 7), 0.25f, 0.125f));
        UNROLL for (int i = 0; i < 4; i++) {
            select_shifted(out, i, IQ1_GRID[byte_perm(index, rest >> 3 * i & 7, 0x5540 + i)], rest >> 15);
        }
        return out;
    }
};

// 32 grid indices, a nibble of 3 high bits and a shift for each, 4 half-words of 4 scales and a nibble of the unit
struct IQ1_M : Blocks<256, 56, WITH_HALVES> {
    static DEVICE Group decode(const u8* blocks, int g) {
        using namespace bits;
        const u8* block = block_of(blocks, g);
        u32 j = g & 7, index = load<1, 4>(block + 4 * j)[0], rest = load_u16(block + 32 + 2 * j);
        Words<2> last = load<2, 8>(block + 48);
        u32 nibbles = byte_perm(last[0], last[1], 0x7531) >> 4 & 15 * EACH;
        float unit = half_to_float((u16)byte_perm(nibbles | nibbles >> 4, 0, 0x20));
        u32 small = (j < 4 ? last[0] : last[1]) >> (j / 2 % 2 * 16 + j % 2 * 6);
        Group out = uniform(0.f);
        UNROLL for (int h = 0; h < 2; h++) out.scale[h] = unit * fmaf((int)(small >> 3 * h & 7), 0.25f, 0.125f);
        UNROLL for (int i = 0; i < 4; i++) {
            select_shifted(out, i, IQ1_GRID[byte_perm(index, rest >> 4 * i & 7, 0x5540 + i)], rest >> 4 * i & 8);
        }
        return out;
    }
};

// unit, and for each group 4 grid indices and a word of 4 × 7 signs and a scale
struct IQ2_XXS : Blocks<256, 66> {
    static DEVICE Group decode(const u8* blocks, int g) {
        using namespace bits;
        const u8* block = block_of(blocks, g);
        Scaled<2> own(block + 8 * (g & 7));
        Group out = iq2_scales(load_half(block), (own.w[1] >> 28) * 17);
        UNROLL for (int i = 0; i < 4; i++) {
            select_signed(out, i, IQ2_XXS_GRID[byte_perm(own.w[0], 0, 0x4440 + i)], even_signs(own.w[1] >> 7 * i));
        }
        return out;
    }
};

// unit, 32 half-words of a 9-bit grid index and 7 signs, 16 scale nibbles
struct IQ2_XS : Blocks<256, 74, WITH_HALVES> {
    static DEVICE Group decode(const u8* blocks, int g) {
        using namespace bits;
        const u8* block = block_of(blocks, g);
        Scaled<2> own(block + 8 * (g & 7));
        Group out = iq2_scales(load_half(block), block[66 + (g & 7)]);
        UNROLL for (int i = 0; i < 4; i++) {
            const u32 both = own.w[i / 2] >> i % 2 * 16;
            select_signed(out, i, IQ2_XS_GRID[both & 511], even_signs(both >> 9));
        }
        return out;
    }
};

// unit, 32 grid indices, 256 signs, the indices' 32 × 2 high bits, 16 scale nibbles
struct IQ2_S : Blocks<256, 82, WITH_HALVES> {
    static DEVICE Group decode(const u8* blocks, int g) {
        using namespace bits;
        const u8* block = block_of(blocks, g);
        u32 j = g & 7, index = load_pair(block + 2 + 4 * j), signs = load_pair(block + 34 + 4 * j);
        u32 high = block[66 + j];
        Group out = iq2_scales(load_half(block), block[74 + j]);
        UNROLL for (int i = 0; i < 4; i++) {
            select_signed(out, i, IQ2_S_GRID[byte_perm(index, high >> 2 * i & 3, 0x5540 + i)], signs >> 8 * i);
        }
        return out;
    }
};

// unit, 64 grid indices, and for each group a word of 4 × 7 signs and a scale
struct IQ3_XXS : Blocks<256, 98> {
    static DEVICE Group decode(const u8* blocks, int g) {
        using namespace bits;
        const u8* block = block_of(blocks, g);
        u32 j = g & 7, extra = load_pair(block + 66 + 4 * j);
        Scaled<2> index(block + 8 * j);
        Group out = uniform(load_half(block) * fmaf((int)(extra >> 28), 0.5f, 0.25f));
        UNROLL for (int i = 0; i < 8; i++) {
            // The eighth sign makes the number of negative values even.
            u32 signs = extra >> i / 2 * 7 & 127;
            if (i % 2) signs = signs >> 4 | __popc(signs) << 3;
            out.q[i] = negate(IQ3_XXS_GRID[byte_perm(index.w[i / 4], 0, 0x4440 + i % 4)], signs);
        }
        return out;
    }
};

// unit, 64 grid indices, their 64 ninth bits, 256 signs, 8 scale nibbles
struct IQ3_S : Blocks<256, 110> {
    static DEVICE Group decode(const u8* blocks, int g) {
        using namespace bits;
        const u8* block = block_of(blocks, g);
        u32 j = g & 7, ninth = block[66 + j], signs = load_pair(block + 74 + 4 * j);
        Scaled<2> index(block + 8 * j);
        Group out = uniform(load_half(block) * (int)(1 + 2 * (block[106 + j / 2] >> j % 2 * 4 & 15)));
        UNROLL for (int i = 0; i < 8; i++) {
            u32 entry = byte_perm(index.w[i / 4], spread(ninth >> i / 4 * 4), 0xcc40 + i % 4 * 0x11);
            out.q[i] = negate(IQ3_S_GRID[entry], signs >> 4 * i);
        }
        return out;
    }
};

// unit, the high bit pairs and the nibbles of 8 scales, 128 bytes of table indices
struct IQ4_XS : Blocks<256, 136> {
    static DEVICE Group decode(const u8* blocks, int g) {
        using namespace bits;
        const u8* block = block_of(blocks, g);
        u32 j = g & 7;
        Words<2> head = load<2, 8>(block);
        int small = (head[1] >> 4 * j & 15) | (head[0] >> (12 + 2 * j) & 48);
        return look_up<IQ4_VALUES>(load<4, 8>(block + 8 + 16 * j).w, half_to_float((u16)head[0]) * (small - 32));
    }
};
