"""Gemma 4 26B-A4B, like Unsloth's UD-Q4_K_M and UD-Q3_K_M.

A head that is the token table cannot tell t + 1 from t - 1, so this one has an `output` of the table's size and type.
"""

import gguf
import numpy as np
from gguf import GGMLQuantizationType as T
from synth import Model, Tensor, in_layer, matrix, norm

from . import add_settings

LAYERS, WIDTH, VOCAB, HIDDEN, EXPERTS, EXPERT_WIDTH = 30, 2816, 262_144, 2112, 128, 704
# The head; gate and up, and down; and those two in the last layer.
MIXES = {
    "q4": (T.Q8_0, (T.Q4_K, T.Q5_1), (T.Q4_K, T.Q8_0)),
    "q3": (T.Q6_K, (T.IQ3_XXS, T.IQ4_NL), (T.IQ4_XS, T.Q8_0)),
}
# Each branch ends in a norm, whose weight is all that keeps it from drowning the embedding.
BRANCH = 0.12


def block(windowed: bool, gate_up: T, down: T) -> list[Tensor]:
    size, kv_heads = (256, 8) if windowed else (512, 2)
    plain = ["attn_norm", "ffn_norm", "post_ffw_norm_1", "pre_ffw_norm_2", "post_ffw_norm_2"]
    return [
        *(norm(name, WIDTH) for name in plain),
        *(norm(name, WIDTH, BRANCH) for name in ["post_attention_norm", "post_ffw_norm"]),
        # Scores are not scaled.
        *(norm(name, size, size**-0.25) for name in ["attn_q_norm", "attn_k_norm"]),
        matrix("attn_q", (16 * size, WIDTH)),
        *(matrix(name, (kv_heads * size, WIDTH)) for name in ["attn_k", "attn_v"][: 1 + windowed]),
        matrix("attn_output", (WIDTH, 16 * size)),
        *(matrix(name, (HIDDEN, WIDTH)) for name in ["ffn_gate", "ffn_up"]),
        matrix("ffn_down", (WIDTH, HIDDEN)),
        matrix("ffn_gate_inp", (EXPERTS, WIDTH), T.F32),
        ("ffn_gate_inp.scale", (WIDTH,), T.F32, WIDTH**0.5, 2.0),
        matrix("ffn_gate_up_exps", (EXPERTS, 2 * EXPERT_WIDTH, WIDTH), gate_up),
        matrix("ffn_down_exps", (EXPERTS, WIDTH, EXPERT_WIDTH), down),
        ("ffn_down_exps.scale", (EXPERTS,), T.F32, 1.0, 0.1),
        ("layer_output_scale.weight", (1,), T.F32, 1.0, 0.005),
    ]


def model(layers: int, mix: str) -> Model:
    head, usual, last = MIXES[mix]
    windowed = [layer % 6 != 5 and layer != layers - 1 for layer in range(layers)]
    divisors = np.where(np.arange(256) < 64, 1.0, 1e30)
    tensors = [norm("output_norm", WIDTH), ("rope_freqs.weight", (256,), T.F32, divisors, 0.0)]
    for layer in range(layers):
        tensors += in_layer(layer, block(windowed[layer], *(last if layer == LAYERS - 1 else usual)))
    sizes = ["attention.key_length", "attention.value_length", "rope.dimension_count"]
    settings = {
        "block_count": layers,
        "context_length": 262_144,
        "embedding_length": WIDTH,
        "embedding_length_per_layer_input": 0,
        "feed_forward_length": HIDDEN,
        "attention.head_count": 16,
        "attention.head_count_kv": [8 if window else 2 for window in windowed],
        "attention.sliding_window": 1024,
        "attention.sliding_window_pattern": windowed,
        "attention.shared_kv_layers": 0,
        "attention.layer_norm_rms_epsilon": 1e-6,
        **{key + suffix: size for key in sizes for suffix, size in [("", 512), ("_swa", 256)]},
        "rope.freq_base": 1e6,
        "rope.freq_base_swa": 1e4,
        "expert_count": EXPERTS,
        "expert_used_count": 8,
        "expert_feed_forward_length": EXPERT_WIDTH,
        "final_logit_softcapping": 30.0,
    }

    def describe(writer: gguf.GGUFWriter) -> None:
        add_settings(writer, settings)
        control, single = ["<pad>", "<eos>", "<bos>"], [f"<0x{byte:02X}>" for byte in range(256)]
        pieces = [*control, *single, "\n", "▁", "t", "▁t"]
        pieces += [f"▁t{token}" for token in range(len(pieces), VOCAB)]
        kinds = [gguf.TokenType.CONTROL] * len(control) + [gguf.TokenType.BYTE] * len(single)
        writer.add_tokenizer_model("gemma4")
        writer.add_token_list(pieces)
        writer.add_token_types(kinds + [gguf.TokenType.NORMAL] * (VOCAB - len(kinds)))
        writer.add_token_merges(["▁ t"])
        writer.add_eos_token_id(1)
        writer.add_bos_token_id(2)
        writer.add_add_space_prefix(False)

    return Model("gemma4", WIDTH, VOCAB, head, tensors, describe, embedding_scale=WIDTH**0.5)
