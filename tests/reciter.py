"""Tiny GGUF models whose weights recite a script, so that tests get exact output from the real engine.

    path = recite(tmp_path / "actor.gguf", [Line("weather", call("forecast", city="Oslo"), thinking="I must look.")])

A line is cut into pieces, each a token of its own. Embeddings are one-hot, the one layer adds nothing, and the head
maps each piece to the next. The chat template picks the line: it ends the prompt with that line's cue, a token made of
unusual white space. After any other token the model says `otherwise`.

With the template variable `show`, the template refuses the request, giving its messages and tools as JSON.
"""

import json
import re
import string
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import gguf
import numpy as np

START, END = "<|im_start|>", "<|im_end|>"
HEAD_SIZE = 64

# Like the templates of recent reasoning models, it allows a system message only at the top.
TEMPLATE = r"""
{%- if show %}{{ raise_exception({'messages': messages, 'tools': tools} | tojson) }}{% endif %}
{%- set state = namespace(heard='') %}
{%- if tools %}
    {{- '<|im_start|>system\n' }}
    {%- for tool in tools %}{{ tool | tojson }}{{ '\n' }}{% endfor %}
    {{- 'Write <tool_call>\n<function=NAME>\n<parameter=KEY>\nVALUE\n</parameter>\n</function>\n</tool_call>\n' }}
    {{- '<|im_end|>\n' }}
{%- endif %}
{%- for message in messages %}
    {%- if message.role == 'system' and not loop.first %}{{ raise_exception('A system message is late.') }}{% endif %}
    {%- if message.role == 'assistant' %}{% set state.heard = '' %}
    {%- elif message.role != 'system' %}{% set state.heard = state.heard + message.content %}{% endif %}
    {{- '<|im_start|>' + message.role + '\n' }}
    @THOUGHT
    {{- message.content }}
    {%- for call in message.tool_calls or [] %}
        {{- '<tool_call>\n<function=' + call.function.name + '>\n' }}
        {%- for key, value in call.function.arguments | items %}
            {{- '<parameter=' + key + '>\n' + (value if value is string else value | tojson) + '\n</parameter>\n' }}
        {%- endfor %}
        {{- '</function>\n</tool_call>' }}
    {%- endfor %}
    {{- '<|im_end|>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- '<|im_start|>assistant\n' }}
    @THINK
    @CUES
{%- endif %}
"""
THOUGHT = r"""{%- if message.reasoning_content %}<think>{{ '\n' + message.reasoning_content }}
</think>{{ '\n\n' }}{% endif %}"""
THINK = r"""{%- set thinks = enable_thinking is not false %}
{{- '<think>\n' if thinks else '<think>\n\n</think>\n\n' }}"""


@dataclass
class Line:
    """What the model says when `when` occurs in the messages since its last turn. The first line that fits wins.

    A line with a call fits only if there are tools. An `endless` line starts over instead of ending.
    """

    when: str
    text: str
    thinking: str = ""
    endless: bool = False


def call(tool: str, /, **arguments: object) -> str:
    """A tool call as the model writes it."""
    values = {key: value if isinstance(value, str) else json.dumps(value) for key, value in arguments.items()}
    parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    return f"<tool_call>\n<function={tool}>\n{parameters}</function>\n</tool_call>"


class Script:
    """Which token follows which."""

    def __init__(self, piece: int, markers: Sequence[str]) -> None:
        self.piece = piece
        self.markers = [marker.encode() for marker in markers]
        self.next: dict[bytes, bytes] = {}
        self.rest: dict[bytes, bytes] = {}

    def add(self, cue: str, text: str, endless: bool = False) -> None:
        """Makes `text` follow `cue`."""
        pieces: list[bytes] = []
        rest = text.encode() + b"..." * endless
        for run in re.split(b"(" + b"|".join(map(re.escape, [END.encode(), *self.markers])) + b")", text.encode()):
            if (cut := self.cut(run, rest)) is None:
                raise ValueError(f"a piece of {run!r} would need two successors")
            pieces += cut
            rest = rest[len(run) :]
        self.next |= zip([cue.encode(), *pieces], [*pieces, pieces[0] if endless else END.encode()], strict=True)

    def cut(self, run: bytes, rest: bytes) -> list[bytes] | None:
        """Pieces for `run`, which starts `rest`. Each grows until it is new, or leads the way that it did before."""
        if not run:
            return []
        sizes = [] if run in self.markers else range(self.piece, len(run) - self.piece + 1)
        for size in [*sizes, len(run)]:
            if self.rest.setdefault(run[:size], rest[size:]) == rest[size:]:
                if (others := self.cut(run[size:], rest[size:])) is not None:
                    return [run[:size], *others]
        return None


def recite(
    path: Path,
    lines: Sequence[Line] = (),
    otherwise: str = "Nothing to say.",
    *,
    thinks: bool = True,
    context: int = 131072,
    piece: int = 4,
    markers: Sequence[str] = (),
) -> Path:
    """Writes a model to `path`. Pieces have at least `piece` bytes, and cut through characters and markup alike.

    Each of `markers`, such as `</think>`, is a single token as in real models, so only one line can have it.
    """
    cues: list[str] = []
    script, branches = Script(piece, markers), []
    script.add("", otherwise)
    for line in lines:
        plain, thoughtful = ("\u2003" + "\u2002" * (len(cues) + step) + "\u2004" for step in range(2))
        cues += [plain, thoughtful]
        if thinks:
            script.add(thoughtful, f"{line.thinking}\n</think>\n\n{line.text}", line.endless)
        script.add(plain, line.text, line.endless)
        fits = f"{json.dumps(line.when)} in state.heard" + (" and tools" if "<tool_call>" in line.text else "")
        branches.append(f"{{%- elif {fits} %}}{{{{ '{thoughtful}' if thinks else '{plain}' }}}}")
    template = TEMPLATE.replace("@THOUGHT", THOUGHT * thinks).replace("@THINK", THINK * thinks)
    template = template.replace("@CUES", f"{{%- if false %}}{''.join(branches)}{{%- endif %}}")

    writer = gguf.GGUFWriter(path, "llama")
    writer.add_chat_template(template)
    tokens = add_vocabulary(writer, script, [*cues, *markers])
    add_weights(writer, script, tokens, context)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def add_vocabulary(writer: gguf.GGUFWriter, script: Script, added: list[str]) -> list[bytes]:
    """Bytes, pairs of letters to keep long prompts short, the script's pieces, and the special tokens."""
    pairs = [(first + second).encode() for first in " " + string.ascii_lowercase for second in string.ascii_lowercase]
    special = {START: gguf.TokenType.CONTROL, END: gguf.TokenType.CONTROL}
    special |= dict.fromkeys(added, gguf.TokenType.USER_DEFINED)
    whole = [text.encode() for text in special]
    plain = dict.fromkeys([*(bytes([byte]) for byte in range(256)), *pairs, *script.rest])
    tokens = [token for token in plain if token not in whole]
    alphabet = gguf.vocab.bytes_to_unicode()

    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("qwen2")
    writer.add_token_list([*("".join(alphabet[byte] for byte in token) for token in tokens), *special])
    writer.add_token_types([gguf.TokenType.NORMAL] * len(tokens) + list(special.values()))
    writer.add_token_merges([f"{alphabet[first]} {alphabet[second]}" for first, second in pairs])
    writer.add_eos_token_id(len(tokens) + 1)
    return tokens + whole


def add_weights(writer: gguf.GGUFWriter, script: Script, tokens: list[bytes], context: int) -> None:
    """Each token that has a successor gets a dimension of its own; the others share that of the empty cue."""
    dimension = {token: index for index, token in enumerate(script.next)}
    width = -(-len(dimension) // 256) * 256
    embedding, head = np.zeros((2, len(tokens), width), np.float16)
    embedding[range(len(tokens)), [dimension.get(token, 0) for token in tokens]] = 1
    for token, successor in script.next.items():
        # Normalized, a one-hot value is the root of the width: the successor's logit is 32, and all others are 0.
        head[tokens.index(successor), dimension[token]] = 32 / width**0.5

    writer.add_context_length(context)
    writer.add_embedding_length(width)
    writer.add_block_count(1)
    writer.add_feed_forward_length(HEAD_SIZE)
    writer.add_head_count(1)
    writer.add_head_count_kv(1)
    writer.add_key_length(HEAD_SIZE)
    writer.add_value_length(HEAD_SIZE)
    writer.add_rope_dimension_count(HEAD_SIZE)
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_tensor("token_embd.weight", embedding)
    writer.add_tensor("output.weight", head)
    for name in ["output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"]:
        writer.add_tensor(f"{name}.weight", np.ones(width, np.float32))
    for name in ["attn_q", "attn_k", "attn_v", "ffn_gate", "ffn_up"]:
        writer.add_tensor(f"blk.0.{name}.weight", np.zeros((HEAD_SIZE, width), np.float16))
    for name in ["attn_output", "ffn_down"]:
        writer.add_tensor(f"blk.0.{name}.weight", np.zeros((width, HEAD_SIZE), np.float16))
