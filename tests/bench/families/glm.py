"""GLM 5.3 Flash, like Unsloth's UD-IQ2_XXS or UD-Q4_K_XL, without the few layers that have a type of their own."""

import gguf
from gguf import GGMLQuantizationType as T
from synth import Model, Tensor, add_tokenizer, in_layer, matrix, norm

from . import STREAM_SETTINGS, add_settings, connection, swiglu

LAYERS, DENSE_LAYERS, WIDTH, VOCAB, HIDDEN, EXPERTS, EXPERT_WIDTH = 45, 3, 4096, 154_880, 12_288, 288, 2048
# The types of the experts' gate and up, of their down, of the large dense matrices, of the dense downs and of the head.
MIXES = {"q4": (T.Q4_K, T.Q5_K, T.Q8_0, T.Q8_0, T.Q8_0), "q2": (T.IQ2_XXS, T.IQ3_XXS, T.Q5_K, T.Q6_K, T.Q4_K)}


def mixer(attends: bool, large: T) -> list[Tensor]:
    if attends:
        return [
            matrix("attn_q_a", (1536, WIDTH), large),
            norm("attn_q_a_norm", 1536),
            matrix("attn_q_b", (16_384, 1536)),
            matrix("attn_kv_a_mqa", (512, WIDTH)),
            norm("attn_kv_a_norm", 512),
            matrix("attn_k_b", (64, 512, 256), gain=0.7),
            matrix("attn_v_b", (64, 256, 512)),
            matrix("attn_output", (WIDTH, 16_384), large, 0.2),
            matrix("indexer.attn_q_b", (4096, 1536)),
            *(matrix(name, (128, WIDTH)) for name in ["indexer.attn_k", "indexer_compressor_gate"]),
            norm("indexer.k_norm", 128),
            ("indexer.k_norm.bias", (128,), T.F32, 0.0, 0.1),
            matrix("indexer.proj", (32, WIDTH), T.F32),
            matrix("indexer_compressor_ape", (4, 128), T.F32),
        ]
    return [
        *(matrix(f"attn_{name}", (8192, WIDTH), large) for name in "qkv"),
        *(matrix(f"ssm_conv1d_{name}", (8192, 1, 4), T.F32) for name in "qkv"),
        *(matrix(f"ssm_{name}_a", (128, WIDTH)) for name in "fg"),
        *(matrix(f"ssm_{name}_b", (8192, 128)) for name in "fg"),
        matrix("ssm_beta", (64, WIDTH)),
        ("ssm_a", (64,), T.F32, -1.0, 0.1),
        ("ssm_dt.bias", (8192,), T.F32, -4.0, 1.0),
        norm("ssm_norm", 128),
        matrix("attn_output", (WIDTH, 8192), large, 0.3),
    ]


def block(layer: int, mix: str) -> list[Tensor]:
    up, down, large, dense_down, _ = MIXES[mix]
    common = [
        *(tensor for name in ["attn", "ffn"] for tensor in connection(f"hc_{name}", WIDTH, T.Q8_0)),
        *(norm(name, WIDTH) for name in ["attn_norm", "ffn_norm"]),
        *mixer(layer % 4 == 3, large),
    ]
    if layer < DENSE_LAYERS:
        return common + swiglu("", WIDTH, HIDDEN, large, dense_down, 0.3)
    return [
        *common,
        matrix("ffn_gate_inp", (EXPERTS, WIDTH), T.F32),
        ("exp_probs_b.bias", (EXPERTS,), T.F32, 0.0, 0.01),
        *swiglu("_exps", WIDTH, EXPERT_WIDTH, up, down, 0.25, EXPERTS),
        *swiglu("_shexp", WIDTH, EXPERT_WIDTH, large, dense_down, 0.15),
    ]


def model(layers: int, mix: str) -> Model:
    # The released layers that it has. A short model skips the first ones, so as to have experts and attention.
    released = list(range(max(DENSE_LAYERS + 1, layers)))[-layers:]
    tensors = [norm("output_norm", WIDTH)]
    for index, layer in enumerate(released):
        tensors += in_layer(index, block(layer, mix))
    settings = STREAM_SETTINGS | {
        "block_count": layers,
        "context_length": 1_048_576,
        "embedding_length": WIDTH,
        "vocab_size": VOCAB,
        "feed_forward_length": HIDDEN,
        "leading_dense_block_count": DENSE_LAYERS - released[0],
        "attention.head_count": 64,
        "attention.head_count_kv": [int(layer % 4 == 3) for layer in released],
        "attention.layer_norm_rms_epsilon": 1e-5,
        "attention.layer_norm_epsilon": 1e-6,
        "attention.q_lora_rank": 1536,
        "attention.kv_lora_rank": 512,
        "attention.key_length": 512,
        "attention.value_length": 512,
        "attention.key_length_mla": 256,
        "attention.value_length_mla": 256,
        "attention.indexer.head_count": 32,
        "attention.indexer.key_length": 128,
        "attention.indexer.top_k": 2048,
        "attention.indexer.kpool": 4,
        "rope.dimension_count": 0,
        "kda.head_dim": 128,
        "kda.gate_lower_bound": -5.0,
        "ssm.conv_kernel": 4,
        "expert_count": EXPERTS,
        "expert_used_count": 8,
        "expert_feed_forward_length": EXPERT_WIDTH,
        "expert_shared_count": 1,
        "expert_gating_func": 2,
        "expert_weights_norm": True,
        "expert_weights_scale": 2.5,
        "swiglu_clamp_exp": [10.0] * layers,
        "swiglu_clamp_shexp": [10.0] * layers,
    }

    def describe(writer: gguf.GGUFWriter) -> None:
        add_settings(writer, settings)
        add_tokenizer(writer, VOCAB, "glm4")

    return Model("glm5-next", WIDTH, VOCAB, MIXES[mix][-1], tensors, describe)
