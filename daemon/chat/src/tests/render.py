"""Render each template with each conversation by transformers, JSON in and out. A refusal gives null."""

import json
import sys
from typing import Any

import jinja2
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast

TOKENIZER = PreTrainedTokenizerFast(
    tokenizer_object=Tokenizer(models.BPE()), bos_token="<|begin|>", eos_token="<|im_end|>"
)


def render(template: str, messages: list[dict[str, Any]], **variables: Any) -> str | None:
    try:
        return TOKENIZER.apply_chat_template(
            messages, chat_template=template, tokenize=False, add_generation_prompt=True, **variables
        )
    except (jinja2.TemplateError, TypeError):
        return None


job = json.load(sys.stdin)
json.dump([[render(template, **case) for case in job["conversations"]] for template in job["templates"]], sys.stdout)
