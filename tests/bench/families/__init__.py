"""The families of synth_family.py."""

from collections.abc import Mapping

import gguf
from gguf import GGMLQuantizationType as T
from synth import Tensor, matrix

STREAMS = 4
STREAM_SETTINGS: dict[str, object] = {
    "hyper_connection.count": STREAMS,
    "hyper_connection.sinkhorn_iterations": 20,
    "hyper_connection.epsilon": 1e-6,
}


def add_settings(writer: gguf.GGUFWriter, settings: Mapping[str, object]) -> None:
    """Keys are given without the architecture's prefix. A value's type follows from Python's."""
    for key, value in settings.items():
        kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
        writer.add_key_value(f"{writer.arch}.{key}", value, kind)


def swiglu(suffix: str, width: int, hidden: int, up: T, down: T, gain: float, *count: int) -> list[Tensor]:
    widening = [matrix(f"ffn_{name}{suffix}", (*count, hidden, width), up) for name in ["gate", "up"]]
    return [*widening, matrix(f"ffn_down{suffix}", (*count, width, hidden), down, gain)]


def connection(name: str, width: int, kind: T, writes: bool = True) -> list[Tensor]:
    """A hyper-connection with Sinkhorn's balancing, which keeps the mean of the streams."""
    coefficients, kinds = (STREAMS * (2 + STREAMS), 3) if writes else (STREAMS, 1)
    return [
        matrix(f"{name}_fn", (coefficients, STREAMS * width), kind),
        (f"{name}_base.weight", (coefficients,), T.F32, 0.0, 0.5),
        (f"{name}_scale.weight", (kinds,), T.F32, 0.3, 0.05),
    ]
