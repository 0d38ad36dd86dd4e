"""Writes blocks.bin: what PyPI's `gguf` makes of random blocks of every format, and of values to encode as Q8_0.

A record is a type id (u32), 512 values in that type, and the same as f32. In the last, the f32 values are the source.
That package lacks Q2_0, which llama.cpp decodes: `python blocks.py PATH/libggml-base.so`.
"""

import ctypes
import struct
import sys
from pathlib import Path

import numpy as np
from gguf import GGMLQuantizationType, quants

TYPES = "F32 F16 Q4_0 Q4_1 Q5_0 Q5_1 Q8_0 Q2_K Q3_K Q4_K Q5_K Q6_K IQ3_XXS IQ4_NL IQ3_S IQ4_XS BF16"
TYPES += " MXFP4 IQ1_S IQ1_M IQ2_XXS IQ2_XS IQ2_S"
Q2_0 = 42
LEN = 512


def q2_0_record(rng: np.random.Generator) -> tuple[int, np.ndarray, np.ndarray]:
    blocks, values = rng.integers(0, 256, (LEN // 64, 18), dtype=np.uint8), np.empty(LEN, np.float32)
    blocks[:, 1] &= 0xBF
    ctypes.CDLL(sys.argv[1]).dequantize_row_q2_0(blocks.ctypes, values.ctypes, ctypes.c_int64(LEN))
    return Q2_0, blocks, values


def main() -> None:
    rng = np.random.default_rng(1)
    records = [q2_0_record(rng)]
    for kind in (GGMLQuantizationType[name] for name in TYPES.split()):
        shape = quants.quant_shape_to_byte_shape((LEN,), kind)
        while True:
            blocks = rng.integers(0, 256, shape, dtype=np.uint8)
            if kind.name in ("F32", "F16", "BF16"):
                blocks[1::2] &= 0xBF  # Without its highest exponent bit, a float is finite.
            with np.errstate(all="ignore"):
                values = quants.dequantize(blocks, kind)
            if np.isfinite(values).all():
                break
        records.append((kind, blocks, values))
    source = rng.standard_normal(LEN, dtype=np.float32)
    source[:32] = 0
    records.append((GGMLQuantizationType.Q8_0, quants.quantize(source, GGMLQuantizationType.Q8_0), source))
    data = b"".join(struct.pack("<I", kind) + blocks.tobytes() + values.tobytes() for kind, blocks, values in records)
    Path(__file__).with_suffix(".bin").write_bytes(data)


if __name__ == "__main__":
    main()
