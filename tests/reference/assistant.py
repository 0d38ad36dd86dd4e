"""A tiny assistant for the Gemma fixture, and its guesses in transformers. make.py writes both."""

import torch
from archs import WIDTH, Arch, layers
from draft import GUESSES, NOISE, TRIALS
from torch import Tensor
from torch.nn import Module


def arch(model: Arch) -> Arch:
    """Narrower than the model, and with more query heads."""
    own = dict(
        backbone_hidden_size=WIDTH,
        hidden_size=64,
        intermediate_size=96,
        num_attention_heads=2 * model.config["num_attention_heads"],
        enable_moe_block=False,
        final_logit_softcapping=None,
        vocab_size_per_layer_input=0,
    )
    dense = {key: value for key, value in model.config.items() if "expert" not in key and "moe" not in key}
    return Arch("Gemma4AssistantForCausalLM", model.pre, dense | layers("SSF") | own, model.spread)


def guesses(model: Module, assistant: Module, ids: list[int], start: int) -> Tensor:
    """The logits of a chain, as in assisted generation after a step of one token."""
    past = model(input_ids=torch.tensor([ids[: start - 1]]), use_cache=True).past_key_values if start > 1 else None
    wanted = dict(use_cache=True, output_hidden_states=True, return_shared_kv_states=True)
    last = model(input_ids=torch.tensor([[ids[start - 1]]]), past_key_values=past, **wanted)
    hidden, rows, trials = last.hidden_states[-1].expand(TRIALS, -1, -1), [], torch.arange(TRIALS)[:, None, None]
    shared = {kind: [t.expand(TRIALS, -1, -1, -1) for t in pair] for kind, pair in last.shared_kv_states.items()}
    for token in ids[start : start + GUESSES]:
        hidden = hidden * (1 + NOISE * torch.randn_like(hidden) * (trials > 0))
        joined = torch.cat([model.get_input_embeddings()(torch.full((TRIALS, 1), token)), hidden], -1)
        guess = assistant(inputs_embeds=joined, position_ids=torch.full((TRIALS, 1), start), shared_kv_states=shared)
        hidden = guess.last_hidden_state
        rows.append(guess.logits[:, 0])
    return torch.stack(rows, 1)
