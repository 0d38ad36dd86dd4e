"""Flint 40B-A2.5B, like Unsloth's UD-Q4_K_XL, or with the experts of UD-Q3_K_XL.

Where only the number of layers with a type is published, they are spread evenly.
"""

import gguf
from gguf import GGMLQuantizationType as T
from synth import Model, Tensor, add_tokenizer, in_layer, matrix, norm

from . import add_settings, swiglu

LAYERS, DENSE_LAYERS, WIDTH, VOCAB, HIDDEN, EXPERTS, EXPERT_WIDTH = 49, 2, 2048, 150_144, 6144, 256, 512


def spread(known: dict[int, T], count: int, some: T, others: T) -> dict[int, T]:
    """A type for each layer with experts: `count` of those that are not known have `some`."""
    rest = [layer for layer in range(DENSE_LAYERS, LAYERS) if layer not in known]
    return known | {layer: some if n * count % len(rest) < count else others for n, layer in enumerate(rest)}


# For each layer, the type of the experts' gate and up, and of their down.
MIXES = {
    "q4": (
        spread({2: T.IQ3_S, 21: T.Q4_K, 22: T.Q4_K, 23: T.Q4_K}, 18, T.Q5_K, T.IQ4_XS),
        spread({4: T.Q8_0, 8: T.Q6_K}, 16, T.IQ4_XS, T.Q5_K),
    ),
    "q3": (spread({}, 23, T.IQ3_S, T.IQ3_XXS), spread({}, 0, T.IQ4_XS, T.IQ4_XS)),
}
SHARED = spread({42: T.IQ4_XS}, 12, T.Q5_K, T.Q8_0)


def block(layer: int, mix: str) -> list[Tensor]:
    kind = T.Q5_K if layer in (19, 26, 35, 39, 43, 45, 46) else T.Q8_0
    attention = [
        *(norm(name, WIDTH) for name in ["attn_norm", "ffn_norm"]),
        *(norm(name, 128) for name in ["attn_q_norm", "attn_k_norm"]),
        matrix("attn_q", (4096, WIDTH), kind),
        *(matrix(name, (512, WIDTH), kind) for name in ["attn_k", "attn_v"]),
        matrix("attn_output", (WIDTH, 4096), kind, 0.2),
        ("attn_sinks.weight", (32,), T.F32, 2.0, 1.0),
    ]
    if layer < DENSE_LAYERS:
        return attention + swiglu("", WIDTH, HIDDEN, T.Q8_0, T.Q8_0, 0.3)
    up, down = (kinds[layer] for kinds in MIXES[mix])
    return [
        *attention,
        matrix("ffn_gate_inp", (EXPERTS, WIDTH), T.BF16),
        *swiglu("_exps", WIDTH, EXPERT_WIDTH, up, down, 0.5, EXPERTS),
        *swiglu("_shexp", WIDTH, 2 * EXPERT_WIDTH, SHARED[layer], SHARED[layer], 0.15),
    ]


def model(layers: int, mix: str) -> Model:
    # The released layers that it has. The shortest model skips one, so as to have experts and a window.
    released = [1, 2] if layers == 2 else list(range(layers))
    windowed = [layer not in (0, LAYERS - 1) and layer % 4 != 1 for layer in released]
    tensors = [norm("output_norm", WIDTH)]
    for index, layer in enumerate(released):
        tensors += in_layer(index, block(layer, mix))
    settings = {
        "block_count": layers,
        "context_length": 262_144,
        "embedding_length": WIDTH,
        "feed_forward_length": HIDDEN,
        "leading_dense_block_count": DENSE_LAYERS - released[0],
        "attention.head_count": 32,
        "attention.head_count_kv": 4,
        "attention.key_length": 128,
        "attention.value_length": 128,
        "attention.sliding_window": 513,
        "attention.sliding_window_pattern": windowed,
        "attention.rope_pattern": windowed,
        "attention.layer_norm_rms_epsilon": 1e-6,
        "rope.freq_base": 1e4,
        "expert_count": EXPERTS,
        "expert_used_count": 6,
        "expert_feed_forward_length": EXPERT_WIDTH,
        "expert_shared_count": 2,
        "expert_shared_feed_forward_length": 2 * EXPERT_WIDTH,
        "expert_gating_func": 2,
        "expert_weights_norm": True,
        "expert_weights_scale": 1.0,
    }

    def describe(writer: gguf.GGUFWriter) -> None:
        add_settings(writer, settings)
        add_tokenizer(writer, VOCAB, "flint")

    return Model("flint", WIDTH, VOCAB, T.Q8_0, tensors, describe)
