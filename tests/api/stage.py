"""The script that the tests' models recite, and one way to ask it of every protocol."""

import json
from typing import Any

from harness import Client
from reciter import Line, call

GREETING, THOUGHT, OTHERWISE = "Hello, wörld 🌍! Goodbye.", "They greet me.", "and so it ends."
REPORT = "It rains in Oslo."
SOURCE = '  if a < b && c > d:\n    print("<b>&amp;</b>")\n'
PATCH = "*** Begin Patch\n+new\n*** End Patch"
FORECASTS = [{"city": "Oslo", "days": 3}, {"city": "Tromsø", "days": 1}]
LINES = [
    Line("greet", GREETING, THOUGHT),
    Line("weather", "\n".join(call("forecast", **arguments) for arguments in FORECASTS), "I must look it up."),
    Line("drizzle", REPORT, "Now I know."),
    Line("as JSON", '{"city": "Oslo", "days": 3}', "Thinking {stays} free."),
    Line("source", "Saving.\n" + call("save", lines=2, text=SOURCE, command="pwd && ls -la"), "To disk."),
    Line("patch", call("apply_patch", input=PATCH)),
    Line("goal", call("goals__get_goal")),
    Line("for ever", "On and on and on it goes. ", "Round again.", endless=True),
]
FORECAST = {
    "type": "object",
    "properties": {"city": {"type": "string"}, "days": {"type": "integer"}},
    "required": ["city", "days"],
    "additionalProperties": False,
}
CHAT, RESPONSES, MESSAGES, OLLAMA = PROTOCOLS = ["/v1/chat/completions", "/v1/responses", "/v1/messages", "/api/chat"]


def user(content: Any) -> dict[str, Any]:
    return {"role": "user", "content": content}


def function(name: str = "forecast", parameters: Any = FORECAST, **fields: Any) -> dict[str, Any]:
    """A tool as chat completions and Ollama have it."""
    return {"type": "function", "function": {"name": name, "parameters": parameters, **fields}}


def request(path: str, messages: str | list[Any], **fields: Any) -> dict[str, Any]:
    """The body that asks the protocol at `path` to reply, by default unstreamed."""
    messages = [user(messages)] if isinstance(messages, str) else messages
    return {"model": "actor", "input" if path == RESPONSES else "messages": messages, "stream": False, **fields}


def message(client: Client, messages: str | list[Any], **fields: Any) -> Any:
    """The reply of chat completions."""
    return client.call(CHAT, request(CHAT, messages, **fields))["choices"][0]["message"]


def refusal(client: Client, path: str, body: Any, status: int = 400, headers: dict[str, str] | None = None) -> str:
    """The message of an error, which must have its protocol's form."""
    response = client.post(path, body, headers)
    assert response.status == status, response.text
    error = response.json()["error"]
    if path.startswith("/api/"):
        assert isinstance(error, str)
        return error
    assert response.json()["type"] == "error" and error.keys() == {"type", "code", "message"}
    return error["message"]


def shown(client: Client, path: str, messages: list[Any], **fields: Any) -> Any:
    """The `messages` and `tools` that reach the template."""
    text = refusal(client, path, request(path, messages, chat_template_kwargs={"show": True}, **fields))
    return json.JSONDecoder().raw_decode(text, text.index("{"))[0]


def turns(view: Any) -> list[tuple[str, str]]:
    """The roles and texts of what `shown` gives."""
    return [(message["role"], message["content"]) for message in view["messages"]]
