"""Who may call, and how much they may ask."""

import http.client
from pathlib import Path

import pytest
from conftest import Serve
from harness import Client, Daemon, wait_for

from .stage import CHAT, GREETING, OLLAMA, PROTOCOLS, message, refusal, request, user

KEY, ADMIN = "key-of-a-user-0123456789", "key-of-the-admin-0123456789"


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "localhost:1"}, 200),
        ({"Host": "[::1]:1"}, 200),
        ({"Host": "localhost:1", "Origin": "http://localhost:1"}, 200),
        ({"Host": "evil.example"}, 403),
        ({"Host": "localhost.evil.example"}, 403),
        ({"Host": "127.0.0.1.evil.example"}, 403),
        ({"Host": "evil.example", "Origin": "http://evil.example"}, 403),
        ({"Host": "evil.example", "x-api-key": "dummy"}, 403),
        ({"Origin": "https://evil.example"}, 403),
        ({"Origin": "http://localhost:3000"}, 403),
        ({"Origin": "null"}, 403),
    ],
)
def test_foreign_hosts_and_origins_are_refused(client: Client, headers: dict[str, str], status: int) -> None:
    for response in [client.get("/health", headers), client.post(OLLAMA, request(OLLAMA, "greet"), headers)]:
        assert (response.status, response.headers["Access-Control-Allow-Origin"]) == (status, None)


def test_hosts_and_origins_can_be_allowed_while_running(serve: Serve) -> None:
    daemon, page = serve(), {"Host": "box.example:8437", "Origin": "https://chat.example"}
    assert daemon.tcp.get("/v1/models", page).status == 403
    daemon.config.write_text(
        f'allowed_hosts = ["box.example"]\nallowed_origins = ["https://chat.example"]\napi_keys = ["{KEY}"]'
    )
    wait_for(lambda: daemon.tcp.get("/v1/models", page).status == 401)
    preflight = daemon.tcp.request("OPTIONS", CHAT, None, page | {"Access-Control-Request-Headers": "x-api-key"})
    assert (preflight.status, preflight.headers["Access-Control-Allow-Headers"]) == (204, "x-api-key")
    response = daemon.tcp.get("/v1/models", page | {"x-api-key": KEY})
    assert (response.status, response.headers["Access-Control-Allow-Origin"]) == (200, "https://chat.example")
    assert daemon.tcp.get("/v1/models", {"Origin": "https://chat.example.org", "x-api-key": KEY}).status == 403


def test_a_key_covers_every_route(serve: Serve) -> None:
    daemon = serve(config=f'api_keys = ["{KEY}"]\nadmin_key = "{ADMIN}"')
    paths = daemon.unix.call("/openapi.json")["paths"]
    for path in set(paths) - {"/health"}:
        assert daemon.tcp.get(path).status == 401, path
        assert "API key" in refusal(daemon.tcp, path, {}, 401)
    for wrong in ["", KEY[:-1], KEY + "0", KEY.upper()]:
        assert daemon.tcp.get("/v1/models", {"Authorization": f"Bearer {wrong}", "x-api-key": wrong}).status == 401
    for headers in [{"Authorization": f"Bearer {KEY}"}, {"x-api-key": KEY, "Host": "box.example"}]:
        assert [daemon.tcp.get(path, headers).status for path in ["/v1/models", "/admin/models"]] == [200, 403]
    assert daemon.tcp.get("/admin/models", {"x-api-key": ADMIN}).status == 200
    assert daemon.tcp.get("/health").status == 200
    assert "/metrics: 401 (invalid_api_key)" in daemon.log and KEY not in daemon.log


def test_limits(serve: Serve, models: dict[str, Path]) -> None:
    daemon = serve(models, ["--threads", 1], "max_body_mib = 1\nmax_requests = 1")
    for path in PROTOCOLS:
        assert str(1 << 20) in refusal(daemon.tcp, path, request(path, "x" * (8 << 20)), 413)
    unannounced = http.client.HTTPConnection("127.0.0.1", daemon.port)
    unannounced.request("POST", CHAT, (b" " * 65536 for _ in range(32)))
    assert unannounced.getresponse().status == 413
    assert "nested" in refusal(daemon.tcp, CHAT, b"[" * 100_000, 413)
    assert "objects" in refusal(daemon.tcp, CHAT, b"[" + b"{}," * 300_000, 413)
    assert message(daemon.tcp, [user("\\"), user('greet "' + "[" * 200)])["content"] == GREETING

    running = daemon.tcp.post(CHAT, request(CHAT, "for ever", stream=True))
    for path in PROTOCOLS:
        assert "try again" in refusal(daemon.tcp, path, request(path, "greet"), 429)
    assert int(daemon.tcp.post(CHAT, request(CHAT, "greet")).headers["Retry-After"]) > 0
    assert daemon.tcp.get("/health").status == 200
    running.close()
    wait_for(lambda: GREETING in daemon.tcp.post(CHAT, request(CHAT, "greet")).text)


def test_prompts_are_logged_only_on_request(daemon: Daemon, serve: Serve, models: dict[str, Path]) -> None:
    logging = serve(models, ["--threads", 1], "log_prompts = true")
    for each in [daemon, logging]:
        message(each.tcp, "greet the swordfish\nERROR forged")
    assert "swordfish" not in daemon.log and "wörld" not in daemon.log
    assert "swordfish" in logging.log and "\nERROR forged" not in logging.log
