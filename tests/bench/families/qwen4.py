"""Qwen3.8-Flash-Next, like Unsloth's UD-Q4_K_XL.

Its n-gram table has half a million rows in the place of 320 million, so no row has to come from the disk.
"""

import gguf
from gguf import GGMLQuantizationType as T
from synth import Model, Tensor, add_tokenizer, in_layer, matrix, norm

from . import add_settings, swiglu

LAYERS, WIDTH, STREAMS, RANK, VOCAB, EXPERTS, EXPERT_WIDTH = 48, 2560, 4, 320, 248_320, 512, 640
ALL, NGRAM_HEADS, NGRAM_ROWS = STREAMS * WIDTH, 16, 32_749
MIXES = ["q4"]


def connection(name: str) -> list[Tensor]:
    # Its gates are near a half.
    return [norm(f"{name}_norm", ALL, 2.0), matrix(f"{name}_down", (RANK, ALL)), matrix(f"{name}_up", (ALL, RANK))]


def mixer(attends: bool) -> list[Tensor]:
    if attends:
        return [
            matrix("attn_q", (12_288, WIDTH)),
            *(matrix(name, (512, WIDTH)) for name in ["attn_k", "attn_v"]),
            *(norm(name, 256) for name in ["attn_q_norm", "attn_k_norm"]),
            matrix("attn_output", (WIDTH, 6144), gain=0.4),
            matrix("indexer.q_proj", (512, WIDTH), T.BF16),
            matrix("indexer.k_proj", (128, WIDTH), T.BF16),
            *(norm(name, 128) for name in ["indexer.q_norm", "indexer.k_norm"]),
        ]
    return [
        matrix("attn_qkv", (10_240, WIDTH)),
        matrix("attn_gate", (6144, WIDTH)),
        matrix("ssm_conv1d", (10_240, 4), T.F32),
        *(matrix(name, (48, WIDTH), T.F32) for name in ["ssm_alpha", "ssm_beta"]),
        ("ssm_dt.bias", (48,), T.F32, -2.0, 1.0),
        ("ssm_a", (48,), T.F32, -0.5, 0.1),
        norm("ssm_norm", 128),
        matrix("ssm_out", (WIDTH, 6144), gain=0.3),
    ]


def block(layer: int, attends: bool) -> list[Tensor]:
    up, down = T.Q5_K if layer == 2 else T.Q4_K, T.Q8_0 if layer in (2, 4, 30, 46, 47) else T.Q5_1
    memory = [
        matrix("ple_key", (ALL, WIDTH)),
        matrix("ple_value", (WIDTH, WIDTH), gain=0.2),
        *(norm(f"ple_norm_{name}", ALL) for name in ["key", "query", "conv"]),
        matrix("ple_conv1d", (ALL, 4), T.F32, 0.2),
    ]
    return [
        *(memory if layer == 1 else []),
        *connection("hc_attn"),
        *connection("hc_ffn"),
        *(matrix(name, (STREAMS, ALL), T.F32) for name in ["hc_attn_inject", "hc_ffn_inject"]),
        *mixer(attends),
        matrix("ffn_gate_inp", (EXPERTS, WIDTH), T.F32),
        matrix("ffn_gate_inp_shexp", (WIDTH,), T.F32),
        *swiglu("_exps", WIDTH, EXPERT_WIDTH, up, down, 0.6, EXPERTS),
        *swiglu("_shexp", WIDTH, EXPERT_WIDTH, T.Q8_0, T.Q8_0, 0.3),
    ]


def model(layers: int, mix: str) -> Model:
    # A short model attends in its last layer, unless that has the n-gram memory, which llama.cpp would refuse.
    attends = [layer % 4 == 3 or layer == layers - 1 > 1 for layer in range(layers)]
    table: Tensor = ("per_layer_token_embd.weight", (NGRAM_HEADS * NGRAM_ROWS, 160), T.IQ4_NL, 0.0, 1.0)
    tensors = [table, *connection("output_hc")]
    for layer in range(layers):
        tensors += in_layer(layer, block(layer, attends[layer]))
    settings = {
        "block_count": layers,
        "context_length": 262_144,
        "embedding_length": WIDTH,
        "embedding_length_per_layer_input": 160,
        "attention.head_count": 24,
        "attention.head_count_kv": 2,
        "attention.key_length": 256,
        "attention.value_length": 256,
        "attention.layer_norm_rms_epsilon": 1e-6,
        "attention.recurrent_layers": [not full for full in attends],
        "attention.compress_ratios": [4 * full for full in attends],
        "attention.indexer.head_count": 4,
        "attention.indexer.key_length": 128,
        "attention.indexer.top_k": 2048,
        "full_attention_interval": 4,
        "rope.freq_base": 1e7,
        "rope.dimension_count": 64,
        "rope.dimension_sections": [11, 11, 10, 0],
        "ssm.conv_kernel": 4,
        "ssm.state_size": 128,
        "ssm.group_count": 16,
        "ssm.time_step_rank": 48,
        "ssm.inner_size": 6144,
        "expert_count": EXPERTS,
        "expert_used_count": 10,
        "expert_feed_forward_length": EXPERT_WIDTH,
        "expert_shared_feed_forward_length": EXPERT_WIDTH,
        "hyper_connection.count": STREAMS,
        "hyper_connection.low_rank": RANK,
        "ple.layers": [1],
        "ple.ngram_size": 3,
        "ple.heads_per_ngram": NGRAM_HEADS // 2,
        "ple.conv_kernel": 4,
        "ple.eos_token_id": 248_044,
    }
    hashing = {
        "layer_multipliers": [3**28, 5**19, 7**16],
        "head_offsets": [head * NGRAM_ROWS for head in range(NGRAM_HEADS)],
        "head_vocab_sizes": [NGRAM_ROWS - head for head in range(NGRAM_HEADS)],
    }

    def describe(writer: gguf.GGUFWriter) -> None:
        add_settings(writer, settings)
        for key, values in hashing.items():
            writer.add_key_value(f"qwen4exp.ple.{key}", values, gguf.GGUFValueType.ARRAY, gguf.GGUFValueType.UINT64)
        add_tokenizer(writer, VOCAB, "qwen35")

    return Model("qwen4exp", WIDTH, VOCAB, T.Q8_0, tensors, describe)
