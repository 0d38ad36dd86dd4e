#!/usr/bin/env python3
"""Measure what a running daemon spends around the model: tokenizing, preparing a long request, and grammars.

`json` also checks each sampled answer against its schema, with PyPI's jsonschema, and fails if one does not fit.
"""

import argparse
import json
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from measure import post

ROOT = Path(__file__).resolve().parents[2]


def record(**properties: Any) -> dict[str, Any]:
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


NAME = {"type": "string", "minLength": 1, "maxLength": 24}
TASKS = [
    ("Invent a person.", record(name=NAME, age={"type": "integer", "minimum": 18, "maximum": 99})),
    ("Rate this review: 'Too slow.'", record(mood={"enum": ["good", "bad"]}, sure={"type": "boolean"})),
    ("Name some colours.", {"type": "array", "items": NAME, "minItems": 2, "maxItems": 3}),
    ("Write a poem, and no JSON.", record(code={"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"})),
    (
        "Pick a city and a date.",
        record(city={"anyOf": [{"$ref": "#/$defs/name"}, {"type": "null"}]}, day={"type": "string", "format": "date"})
        | {"$defs": {"name": NAME}},
    ),
]


class Client:
    def __init__(self, url: str, model: str) -> None:
        self.url, self.model = url, model

    def open(self, path: str, body: dict[str, Any]) -> tuple[float, Any]:
        """When the request was sent, and its response, of which only the headers have been read."""
        return time.perf_counter(), post(self.url + path, {"model": self.model, **body})

    def count(self, text: str) -> tuple[int, float]:
        start, response = self.open("/v1/messages/count_tokens", {"messages": [{"role": "user", "content": text}]})
        return json.load(response)["input_tokens"], time.perf_counter() - start

    def chat(self, prompt: str, schema: dict[str, Any] | None, **options: Any) -> tuple[str, float]:
        """The answer, and its tokens a second after the first."""
        body = {"messages": [{"role": "user", "content": prompt}], "stream": True, **options}
        body |= {"stream_options": {"include_usage": True}, "reasoning_effort": "none"}
        if schema is not None:
            body["response_format"] = {"type": "json_schema", "json_schema": {"schema": schema, "strict": True}}
        text, times, tokens = "", [], 0
        for line in self.open("/v1/chat/completions", body)[1]:
            chunk = json.loads(line[5:]) if line.startswith(b"data: {") else {}
            tokens = (chunk.get("usage") or {}).get("completion_tokens", tokens)
            for delta in (choice["delta"] for choice in chunk.get("choices", [])):
                if delta.get("content") or delta.get("tool_calls"):
                    text += delta.get("content") or ""
                    times.append(time.perf_counter())
        return text, (tokens - 1) / (times[-1] - times[0]) if len(times) > 1 else 0.0


def sources() -> str:
    """This repository's code and documentation, as a sample of what agents send."""
    patterns = ["docs/*.md", "daemon/**/*.rs", "kernels/**/*.rs"]
    return "".join(path.read_text() for pattern in patterns for path in sorted(ROOT.glob(pattern)))


def tokenizing(client: Client, runs: int) -> None:
    text = sources()
    for _ in range(3):
        text = (4 * text)[: len(text) * 131072 // client.count(text)[0]]
    # A new first character keeps the text out of the tokenizer's cache.
    counts, seconds = zip(*(client.count(f"{run}{text}") for run in range(runs)), strict=True)
    print(f"{counts[0]} tokens of new text: {1000 * statistics.median(seconds):.1f} ms")


def preparing(client: Client, runs: int) -> None:
    """Counting does all that a request needs before the engine has it: parsing, the template and the tokenizer."""
    text = sources()
    parts = [text[start : start + 1700] for start in range(0, 54 * 1700, 1700)]
    schemas = [record(**{f"p{n}": NAME | {"description": part[n::8]} for n in range(4)}) for part in parts[:12]]
    tools = [{"name": f"t{n}", "input_schema": schema} for n, schema in enumerate(schemas)]
    history = [{"role": "assistant" if n % 2 else "user", "content": part} for n, part in enumerate(parts[4:])]
    seconds = []
    for run in range(runs + 1):
        body = {"messages": [*history, {"role": "user", "content": f"Go on, {run}."}], "tools": tools}
        start, response = client.open("/v1/messages/count_tokens", body)
        response.read()
        seconds.append(time.perf_counter() - start)
    print(f"a {len(json.dumps(body)) // 1000} KB request seen before: {1000 * statistics.median(seconds[1:]):.2f} ms")


def grammar(client: Client, runs: int) -> None:
    """The same prompt with and without a schema, in turns, so that both meet the same conditions."""
    prompt = "List twenty people as a JSON array, each with a name, an age and a sentence on their job."
    person = record(name={"type": "string"}, age={"type": "integer"}, job={"type": "string"})
    # The lower bound keeps any model within the string, where each character makes a new state of the grammar.
    essay = record(text={"type": "string", "minLength": 2000, "maxLength": 4000})
    tools = [{"type": "function", "function": {"name": "save", "parameters": essay, "strict": True}}]
    cases: dict[str, tuple[dict[str, Any] | None, dict[str, Any]]] = {
        "free": (None, {"ignore_eos": True}),
        "a schema": ({"type": "array", "items": person, "minItems": 20}, {}),
        "a bounded string": (essay, {}),
        "a bounded string in a call": (None, {"tools": tools, "tool_choice": "required"}),
    }
    rates = [
        [client.chat(prompt, schema, max_tokens=128, seed=run, **options)[1] for schema, options in cases.values()]
        for run in range(runs + 1)
    ]
    medians = [statistics.median(column) for column in zip(*rates[1:], strict=True)]
    for name, rate in zip(cases, medians, strict=True):
        print(f"{name}: {rate:.1f} tokens/s, {1 - rate / medians[0]:.1%} lost")


def validity(client: Client, runs: int) -> None:
    import jsonschema  # The other measures need nothing that Python lacks.

    def fits(seed: int) -> bool:
        prompt, schema = TASKS[seed % len(TASKS)]
        answer, _ = client.chat(prompt, schema, max_tokens=256, temperature=1.0, top_k=0, top_p=1.0, seed=seed)
        try:
            jsonschema.validate(json.loads(answer), schema, format_checker=jsonschema.FormatChecker())
        except (ValueError, jsonschema.ValidationError) as error:
            print(f"seed {seed}: {answer!r}: {error}")
            return False
        return True

    with ThreadPoolExecutor(8) as threads:
        valid = sum(threads.map(fits, range(runs)))
    print(f"{valid} of {runs} sampled answers fit their schema")
    sys.exit(valid < runs)


def main() -> None:
    measures = {
        "tokenize": (tokenizing, 9),
        "prepare": (preparing, 51),
        "grammar": (grammar, 5),
        "json": (validity, 200),
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=measures)
    parser.add_argument("model")
    parser.add_argument("--url", default="http://127.0.0.1:8437")
    parser.add_argument("--runs", type=int)
    args = parser.parse_args()
    measure, runs = measures[args.measure]
    measure(Client(args.url, args.model), args.runs or runs)


if __name__ == "__main__":
    main()
