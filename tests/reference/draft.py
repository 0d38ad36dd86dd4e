"""Write NAME.draft.json: the guesses of a Qwen3.5 fixture's draft block, by a plain rendering in PyTorch.

transformers does not run that block. So the whole model is rendered here from the GGUF file, and must first give the
log-probabilities that transformers gave: the block is made of the same attention and feed-forward code.
"""

import argparse
import json
from pathlib import Path
from typing import Any

import gguf
import torch
from torch import Tensor
from torch.nn import functional

TOP, GUESSES = 8, 3
# Gaps both short and long, and guesses that cross the end of a page.
STARTS = [1, 2, 5, 12, 40, 41, 44, 51, 120, 126, 200, 203, 250, 254, 255, 256, 260]
# Routers and best tokens must win by this much, or rounding could choose otherwise.
MARGIN = 0.02


class Model:
    def __init__(self, path: Path) -> None:
        reader, prefix = gguf.GGUFReader(path), path.stem + "."
        self.keys = {key.removeprefix(prefix): field.contents() for key, field in reader.fields.items()}
        self.tensors = {t.name.removesuffix(".weight"): torch.tensor(t.data).float() for t in reader.tensors}
        heads = self.keys["ssm.time_step_rank"]
        stacks = {"attn_qkv_gate": ("attn_qkv", "attn_gate"), "ssm_beta_alpha": ("ssm_beta", "ssm_alpha")}
        for name, tensor in list(self.tensors.items()):
            at, _, kind = name.rpartition(".")
            last = heads if kind == "ssm_beta_alpha" else heads * self.keys["ssm.state_size"]
            self.tensors.update(
                zip((f"{at}.{part}" for part in stacks.get(kind, ())), (tensor[:-last], tensor[-last:]), strict=False)
            )
        self.epsilon = self.keys["attention.layer_norm_rms_epsilon"]
        self.layers = self.keys["block_count"] - 1
        self.margins = torch.ones(1)

    def norm(self, x: Tensor, name: str) -> Tensor:
        return functional.rms_norm(x, x.shape[-1:], self.tensors[name], self.epsilon)

    def linear(self, x: Tensor, name: str) -> Tensor:
        return x @ self.tensors[name].reshape(-1, x.shape[-1]).T

    def rotate(self, x: Tensor) -> Tensor:
        pairs = self.keys["rope.dimension_count"] // 2
        angles = torch.arange(len(x))[:, None, None] * self.keys["rope.freq_base"] ** (-torch.arange(pairs) / pairs)
        a, b, rest = x[..., :pairs], x[..., pairs : 2 * pairs], x[..., 2 * pairs :]
        return torch.cat([a * angles.cos() - b * angles.sin(), b * angles.cos() + a * angles.sin(), rest], -1)

    def attention(self, x: Tensor, at: str) -> Tensor:
        size = self.keys["attention.key_length"]
        q, gate = self.linear(x, at + "attn_q").unflatten(1, (-1, 2, size)).unbind(2)
        k, v = (self.linear(x, at + name).unflatten(1, (-1, size)) for name in ("attn_k", "attn_v"))
        q, k = self.rotate(self.norm(q, at + "attn_q_norm")), self.rotate(self.norm(k, at + "attn_k_norm"))
        q, k, v = (t.transpose(0, 1) for t in (q, k, v))
        mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True).transpose(0, 1)
        return self.linear((mixed * gate.sigmoid()).flatten(1), at + "attn_output")

    def delta_net(self, x: Tensor, at: str) -> Tensor:
        size, groups, heads = (self.keys[f"ssm.{key}"] for key in ("state_size", "group_count", "time_step_rank"))
        taps = self.tensors[at + "ssm_conv1d"]
        windows = functional.pad(self.linear(x, at + "attn_qkv").T, (taps.shape[1] - 1, 0)).unfold(1, taps.shape[1], 1)
        mixed = functional.silu((windows * taps[:, None]).sum(2).T).unflatten(1, (-1, size))
        q, k, v = mixed.split([groups, groups, heads], 1)
        q, k = ((t / (t.square().sum(2, True) + self.epsilon).sqrt()).repeat(1, heads // groups, 1) for t in (q, k))
        rate = functional.softplus(self.linear(x, at + "ssm_alpha") + self.tensors[at + "ssm_dt.bias"])
        decay, beta = (self.tensors[at + "ssm_a"] * rate).exp(), self.linear(x, at + "ssm_beta").sigmoid()
        state, out = torch.zeros(heads, size, size), torch.empty_like(v)
        for t in range(len(x)):
            state *= decay[t, :, None, None]
            state += (beta[t, :, None] * k[t])[..., None] * (v[t, :, None] - k[t, :, None] @ state)
            out[t] = (q[t, :, None] @ state)[:, 0] / size**0.5
        gate = functional.silu(self.linear(x, at + "attn_gate"))
        return self.linear(self.norm(out, at + "ssm_norm").flatten(1) * gate, at + "ssm_out")

    def feed_forward(self, x: Tensor, at: str) -> Tensor:
        def swiglu(suffix: str) -> Tensor:
            gate, up, down = (self.tensors[f"{at}ffn_{name}{suffix}"].mT for name in ("gate", "up", "down"))
            result: Tensor = (functional.silu(x @ gate) * (x @ up)) @ down
            return result

        if "expert_count" not in self.keys:
            return swiglu("")
        ranks, used = self.linear(x, at + "ffn_gate_inp"), self.keys["expert_used_count"]
        best = ranks.topk(used + 1).values
        self.margins = best[:, -2] - best[:, -1]
        factors = ranks.masked_fill(ranks <= best[:, -1:], -torch.inf).softmax(1)
        shared = swiglu("_shexp") * self.linear(x, at + "ffn_gate_inp_shexp").sigmoid()
        return (swiglu("_exps") * factors.T[..., None]).sum(0) + shared

    def layer(self, x: Tensor, index: int) -> Tensor:
        at = f"blk.{index}."
        mixer = self.attention if at + "attn_q" in self.tensors else self.delta_net
        x = x + mixer(self.norm(x, at + "attn_norm"), at)
        return x + self.feed_forward(self.norm(x, at + "post_attention_norm"), at)

    def hidden(self, ids: list[int]) -> Tensor:
        x = self.tensors["token_embd"][ids]
        for index in range(self.layers):
            x = self.layer(x, index)
        return self.norm(x, "output_norm")

    def draft(self, ids: list[int], hidden: Tensor) -> Tensor:
        """The block's hidden states, from each token and the state that led to it."""
        at = f"blk.{self.layers}.nextn."
        joined = torch.cat(
            [self.norm(self.tensors["token_embd"][ids], at + "enorm"), self.norm(hidden, at + "hnorm")], 1
        )
        return self.norm(self.layer(self.linear(joined, at + "eh_proj"), self.layers), at + "shared_head_norm")

    def logprobs(self, hidden: Tensor) -> Tensor:
        return self.linear(hidden, "output").log_softmax(-1)


def write(path: Path) -> None:
    model, expected = Model(path), json.loads(path.with_suffix(".json").read_text())
    ids = expected["prompt"]
    hidden = model.hidden(ids)
    got = model.logprobs(hidden).gather(1, torch.tensor(expected["top_ids"][: len(ids)]))
    error = (got - torch.tensor(expected["top_logprobs"][: len(ids)])).abs().max()
    assert error < 1e-4, f"the model differs from transformers' by {error}"

    cases: list[dict[str, Any]] = []
    for start in STARTS:
        states, top_ids, top_logprobs = functional.pad(hidden[:start], (0, 0, 1, 0)), [], []
        for _ in range(GUESSES):
            state = model.draft(ids[: len(states)], states)[-1:]
            states, (values, indices) = torch.cat([states, state]), model.logprobs(state[0]).topk(TOP)
            if min(model.margins[-1], values[0] - values[1]) < MARGIN:
                break
            top_ids.append(indices.tolist())
            top_logprobs.append(values.double().round(decimals=6).tolist())
        cases.append(dict(start=start, top_ids=top_ids, top_logprobs=top_logprobs))
    path.with_suffix(".draft.json").write_text(json.dumps(cases) + "\n")
    print(f"{path.stem}: within {error:.0e} of transformers; {sum(len(case['top_ids']) for case in cases)} guesses")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("fixtures", type=Path, nargs="+", help="qwen35moe.gguf or qwen35.gguf, beside its .json")
    for fixture in parser.parse_args().fixtures:
        write(fixture)
