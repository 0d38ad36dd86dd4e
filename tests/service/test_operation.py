"""The daemon as a service: its sockets, its stop, systemd's protocols, management and metrics."""

import re
import secrets
import signal
import socket
import stat
import subprocess
from pathlib import Path

import pytest
from harness import BINARY, Client, Serve, wait_for
from prometheus_client.openmetrics.parser import text_string_to_metric_families

from .talk import GREETING, ask, ramble, request


def test_both_transports_answer_and_files_are_private(serve: Serve, actor: Path) -> None:
    daemon = serve([actor])
    assert ask(daemon.tcp) == ask(daemon.unix) == GREETING
    assert daemon.stop() == 0
    assert not daemon.socket.exists()
    daemon.start()
    for path in [daemon.socket, daemon.socket.parent, daemon.state_dir, *daemon.state_dir.rglob("*")]:
        assert stat.S_IMODE(path.stat().st_mode) & 0o077 == 0, path


def test_a_stale_socket_is_replaced_but_not_a_live_one_or_a_file(serve: Serve) -> None:
    daemon = serve()
    second = daemon.cli("serve", "--listen", "off")
    assert second.returncode == 1 and f"process {daemon.process.pid}" in second.stderr
    elsewhere = ["serve", "--state-dir", daemon.home / "other"]
    assert "already running there" in daemon.cli(*elsewhere, "--listen", "off").stderr
    assert "`--listen` chooses another" in daemon.cli(*elsewhere, "--listen", f"127.0.0.1:{daemon.port}").stderr
    assert "not a socket" in daemon.cli(*elsewhere, "--listen", "off", "--socket", daemon.config).stderr
    assert daemon.config.exists() and daemon.unix.get("/health").status == 200

    daemon.stop(signal.SIGKILL)
    assert daemon.socket.exists()
    assert daemon.start().unix.get("/health").status == 200


def test_a_wider_bind_needs_a_key(serve: Serve) -> None:
    daemon = serve(start=False)
    refused = daemon.cli("serve", "--listen", "0.0.0.0:0")
    assert refused.returncode == 1 and "api_keys" in refused.stderr
    for remedy in ['api_keys = "k"', "allow_no_key = true"]:
        daemon.config.write_text(remedy)
        assert daemon.cli("config", "check", "--listen", "0.0.0.0:0").returncode == 0


def test_the_key_cannot_be_saved_away_while_the_wider_bind_lasts(serve: Serve) -> None:
    daemon = serve(config=f'listen = "0.0.0.0:0"\napi_keys = "{secrets.token_hex()}"', start=False)
    daemon.process = subprocess.Popen([BINARY, "serve"], env=daemon.env)
    wait_for(lambda: daemon.cli("ps").returncode == 0)
    [address] = daemon.unix.call("/status")["daemon"]["listen"]
    daemon.config.write_text("")
    assert address in wait_for(lambda: daemon.unix.call("/status")["daemon"]["config_error"])
    assert Client(int(address.split(":")[1])).get("/v1/models").status == 401


def test_a_stop_lets_running_requests_finish_and_saves_the_cache(serve: Serve, actor: Path) -> None:
    daemon = serve([actor])
    long = request("hello " * 200)
    daemon.tcp.call("/v1/chat/completions", long)
    events = ramble(daemon.tcp, max_tokens=400)
    assert daemon.stop() == 0
    assert list(events)[-1]["choices"][0]["finish_reason"] == "length"
    usage = daemon.start().tcp.call("/v1/chat/completions", long)["usage"]
    assert usage["prompt_tokens_details"]["cached_tokens"] > 0.9 * usage["prompt_tokens"]


def test_a_request_that_outlasts_the_grace_gets_an_error(serve: Serve, actor: Path) -> None:
    daemon = serve([actor], config="stop_grace = 0")
    events = ramble(daemon.tcp)
    daemon.process.terminate()
    assert "stopping" in list(events)[-1]["error"]["message"]
    assert daemon.process.wait(30) == 0


def test_a_step_beyond_the_stall_limit_ends_the_process(serve: Serve, actor: Path) -> None:
    daemon = serve([actor])
    reply = daemon.tcp.post("/v1/chat/completions", request("hello " * 30000, stream=True))
    daemon.config.write_text('stall_limit = "1ms"')
    assert "no progress for 1ms" in reply.text
    assert daemon.process.wait(60) == 1
    assert "no progress for 1ms" in daemon.log


def test_systemd_hears_of_readiness_life_reloads_and_the_stop(serve: Serve) -> None:
    daemon = serve(start=False)
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
        manager.bind(str(daemon.home / "notify"))
        manager.settimeout(30)
        daemon.env |= {"NOTIFY_SOCKET": manager.getsockname(), "WATCHDOG_USEC": "100000"}
        notices = iter(lambda: manager.recv(4096).decode().split(), None)
        news = (notice for notice in notices if notice != ["WATCHDOG=1"])
        daemon.start()
        assert [next(notices) for _ in range(3)] == [["READY=1"], ["WATCHDOG=1"], ["WATCHDOG=1"]]
        daemon.process.send_signal(signal.SIGHUP)
        reloading, time = next(news)
        assert (reloading, time.split("=")[0], next(news)) == ("RELOADING=1", "MONOTONIC_USEC", ["READY=1"])
        daemon.process.terminate()
        assert next(news) == ["STOPPING=1"]


def test_sockets_from_systemd_are_served_and_outlive_the_process(serve: Serve, actor: Path) -> None:
    daemon = serve([actor], start=False)
    path = daemon.home / "passed.sock"
    with socket.create_server(("127.0.0.1", 0)) as tcp, socket.create_server(str(path), family=socket.AF_UNIX) as unix:
        # As systemd passes them: from descriptor 3 on, with the process's own id.
        script = f'LISTEN_FDS=2 LISTEN_PID=$$ exec "$0" serve 3<&{unix.fileno()} 4<&{tcp.fileno()}'
        for _ in range(2):
            command = ["bash", "-c", script, BINARY]
            daemon.process = subprocess.Popen(command, env=daemon.env, pass_fds=[tcp.fileno(), unix.fileno()])
            assert ask(Client(tcp.getsockname()[1])) == ask(Client(path)) == GREETING
            assert daemon.stop() == 0
            assert path.exists() and not daemon.socket.exists()


def test_management_needs_the_socket_or_the_admin_key(serve: Serve, actor: Path) -> None:
    daemon = serve([actor], config='api_keys = "user"\nadmin_key = "boss"')
    user, boss = {"x-api-key": "user"}, {"x-api-key": "boss"}
    routes = [("GET", "models"), ("GET", "cache")]
    routes += [("POST", name) for name in ["show", "forecast", "load", "unload", "cache/clear", "remove"]]
    for method, name in routes:
        body = {"model": "actor"} if method == "POST" else None
        statuses = [daemon.tcp.request(method, f"/admin/{name}", body, key).status for key in [{}, user, boss]]
        assert statuses == [401, 403, 200], name
    assert [daemon.tcp.get(path).status for path in ["/status", "/metrics", "/"]] == [401, 401, 200]
    assert "daemon" not in daemon.tcp.get("/status", user).json()
    assert daemon.unix.call("/status")["daemon"]["pid"] == daemon.process.pid
    for body in [b"", b"{", {"modle": "actor"}]:
        assert daemon.unix.post("/admin/remove", body).status == 400


def test_metrics_parse_and_count(serve: Serve, actor: Path) -> None:
    name = 'odd "name" \\'
    daemon = serve({name: actor})
    usage = daemon.tcp.call("/v1/chat/completions", request(model=name))["usage"]

    def scrape() -> dict[tuple[str, ...], float]:
        families = text_string_to_metric_families(daemon.tcp.get("/metrics").text)
        return {(sample.name, *sample.labels.values()): sample.value for each in families for sample in each.samples}

    wait_for(lambda: scrape()["hearth_requests_total", "finished"] == 1)
    samples = scrape()
    assert samples["hearth_tokens_total", "read"] == usage["prompt_tokens"]
    assert samples["hearth_tokens_total", "written"] == usage["completion_tokens"]
    assert samples["hearth_requests_running", name] == 0
    assert samples["hearth_model_loads_total",] == 1


def test_a_required_gpu_is_not_replaced_by_the_cpu(serve: Serve, actor: Path) -> None:
    daemon = serve([actor], config="vram_mib = 0\ngpu.required = true")
    assert "`gpu.required` is set" in daemon.cli("run", "actor", "hello").stderr
    assert daemon.tcp.call("/health") == {"status": "degraded"} and "gpu.required" in daemon.cli("ps").stdout
    daemon.config.write_text("vram_mib = 0")
    wait_for(lambda: "configuration reloaded" in daemon.log)
    assert ask(daemon.tcp) == GREETING and daemon.tcp.call("/health") == {"status": "ok"}


@pytest.mark.skipif(Path("/dev/nvidiactl").exists(), reason="needs a machine without NVIDIA's driver")
def test_each_load_looks_for_a_driver_that_came_late(serve: Serve, actor: Path, tmp_path: Path) -> None:
    daemon = serve({"actor": actor, "second": actor, "third": actor}, env={"LD_LIBRARY_PATH": str(tmp_path)})
    assert ask(daemon.tcp) == GREETING and "NVIDIA" not in daemon.log
    driver = b"int cuInit(unsigned flags) { return 100; }"
    subprocess.run(["cc", "-shared", "-xc", "-", "-o", tmp_path / "libcuda.so"], input=driver, check=True)
    assert ask(daemon.tcp, model="second") == ask(daemon.tcp, model="third") == GREETING
    assert daemon.log.count("NVIDIA's driver offers no card: ") == 2
    assert not any(model["on_card"] for model in daemon.unix.call("/status")["models"])


def test_the_journal_gets_fields(serve: Serve, actor: Path) -> None:
    if subprocess.run("unshare -rm mount -t tmpfs none /run", shell=True, capture_output=True).returncode:
        pytest.skip("needs a mount namespace, as the journal's path is fixed")
    daemon = serve([actor], start=False)
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as journal, (daemon.home / "log").open("wb") as stream:
        journal.bind(str(daemon.home / "socket"))
        journal.settimeout(30)
        script = 'mount -t tmpfs none /run && mkdir /run/systemd && ln -s ~ /run/systemd/journal && exec "$@"'
        command = ["unshare", "-rm", "sh", "-c", script, "-", BINARY, "serve", "--listen", "off"]
        log = (daemon.home / "log").stat()
        env = daemon.env | {"JOURNAL_STREAM": f"{log.st_dev}:{log.st_ino}"}
        daemon.process = subprocess.Popen(command, env=env, stderr=stream)
        entries = iter(lambda: journal.recv(65536), None)
        next(entry for entry in entries if b"listening" in entry)
        # A field is NAME=value, or else the name, a line feed, a length of 8 bytes and the value.
        entries = (re.sub(rb"\n..\0{6}", b"=", entry, flags=re.S).decode().splitlines() for entry in entries)
        ask(daemon.unix)
        fields = next(entry for entry in entries if "OUTCOME=finished" in entry)
        assert {"MODEL=actor", "CACHED=0", "PRIORITY=5", "SYSLOG_IDENTIFIER=hearth"} <= set(fields)
    assert daemon.log == ""
