"""DeepSeek V4 Flash, like Unsloth's UD-IQ2_XXS, without the few layers that have a type of their own."""

import gguf
import numpy as np
from gguf import GGMLQuantizationType as T
from synth import Model, Tensor, add_tokenizer, in_layer, matrix, norm, rng

from . import STREAM_SETTINGS, add_settings, connection, swiglu

LAYERS, HASHED_LAYERS, WIDTH, VOCAB, EXPERTS, USED, EXPERT_WIDTH = 43, 3, 4096, 129_280, 256, 6, 2048
MIXES = ["q2"]


def span(layer: int) -> int:
    return 0 if layer < 2 else 128 if layer % 2 else 4


def compressor(owner: str, size: int, tokens: int) -> list[Tensor]:
    both = 2 * size if tokens == 4 else size
    return [
        *(matrix(f"{owner}_compressor_{name}", (both, WIDTH)) for name in ["kv", "gate"]),
        matrix(f"{owner}_compressor_ape", (tokens, both), T.F32),
        norm(f"{owner}_compressor_norm", size),
    ]


def routing(layer: int) -> Tensor:
    if layer >= HASHED_LAYERS:
        return "exp_probs_b.bias", (EXPERTS,), T.F32, 0.0, 0.01
    # Steps this small never come round to an expert twice.
    steps = rng("routes", layer).integers(1, EXPERTS // USED, (VOCAB, USED))
    return "ffn_gate_tid2eid.weight", (VOCAB, USED), T.I32, (steps.cumsum(1) + np.c_[:VOCAB] * 37) % EXPERTS, 0.0


def block(layer: int) -> list[Tensor]:
    indexer = [matrix("indexer.attn_q_b", (8192, 1024)), matrix("indexer.proj", (64, WIDTH), T.F32)]
    return [
        *(tensor for name in ["attn", "ffn"] for tensor in connection(f"hc_{name}", WIDTH, T.F32)),
        *(norm(name, WIDTH) for name in ["attn_norm", "ffn_norm"]),
        matrix("attn_q_a", (1024, WIDTH), T.Q5_K),
        norm("attn_q_a_norm", 1024),
        matrix("attn_q_b", (32_768, 1024)),
        matrix("attn_kv", (512, WIDTH)),
        norm("attn_kv_a_norm", 512),
        ("attn_sinks.weight", (64,), T.F32, 2.0, 1.0),
        matrix("attn_output_a", (8192, 4096)),
        matrix("attn_output_b", (WIDTH, 8192), gain=0.2),
        *(compressor("attn", 512, span(layer)) if span(layer) else []),
        *(indexer + compressor("indexer", 128, 4) if span(layer) == 4 else []),
        matrix("ffn_gate_inp", (EXPERTS, WIDTH), T.BF16),
        routing(layer),
        *swiglu("_exps", WIDTH, EXPERT_WIDTH, T.IQ2_XXS, T.IQ3_XXS, 0.35, EXPERTS),
        *swiglu("_shexp", WIDTH, EXPERT_WIDTH, T.Q5_K, T.Q6_K, 0.15),
    ]


def model(layers: int, mix: str) -> Model:
    # The released layers that it has. A short model skips the first ones, so as to have blocks of both sizes.
    released = list(range(max(HASHED_LAYERS + 1, layers)))[-layers:]
    tensors = [norm("output_norm", WIDTH), *connection("output_hc", WIDTH, T.F32, writes=False)]
    for index, layer in enumerate(released):
        tensors += in_layer(index, block(layer))
    settings = STREAM_SETTINGS | {
        "block_count": layers,
        "context_length": 1_048_576,
        "embedding_length": WIDTH,
        "attention.head_count": 64,
        "attention.head_count_kv": 1,
        "attention.key_length": 512,
        "attention.value_length": 512,
        "attention.layer_norm_rms_epsilon": 1e-6,
        "attention.q_lora_rank": 1024,
        "attention.sliding_window": 128,
        "attention.output_group_count": 8,
        "attention.output_lora_rank": 1024,
        "attention.compress_ratios": [span(layer) for layer in released],
        "attention.compress_rope_freq_base": 160_000.0,
        "attention.indexer.head_count": 64,
        "attention.indexer.key_length": 128,
        "attention.indexer.top_k": 512,
        "rope.dimension_count": 64,
        "rope.freq_base": 1e4,
        "rope.scaling.type": "yarn",
        "rope.scaling.factor": 16.0,
        "rope.scaling.original_context_length": 65_536,
        "rope.scaling.yarn_beta_fast": 32.0,
        "rope.scaling.yarn_beta_slow": 1.0,
        "hash_layer_count": HASHED_LAYERS - released[0],
        "expert_count": EXPERTS,
        "expert_used_count": USED,
        "expert_feed_forward_length": EXPERT_WIDTH,
        "expert_shared_count": 1,
        "expert_gating_func": 4,
        "expert_weights_norm": True,
        "expert_weights_scale": 1.5,
        "swiglu_clamp_exp": [10.0] * layers,
    }

    def describe(writer: gguf.GGUFWriter) -> None:
        add_settings(writer, settings)
        add_tokenizer(writer, VOCAB, "joyai-llm")

    return Model("deepseek4", WIDTH, VOCAB, T.Q4_K, tensors, describe)
