"""The families of synth_family.py."""

from collections.abc import Mapping

import gguf


def add_settings(writer: gguf.GGUFWriter, settings: Mapping[str, object]) -> None:
    """Keys are given without the architecture's prefix. A value's type follows from Python's."""
    for key, value in settings.items():
        kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
        writer.add_key_value(f"{writer.arch}.{key}", value, kind)
