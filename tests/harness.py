"""A running `hearth serve` in folders of its own, and a small HTTP client for both of its transports."""

import contextlib
import http.client
import json
import os
import re
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

ROOT = Path(__file__).resolve().parent.parent
BINARY = Path(os.environ.get("HEARTH_BIN", ROOT / "target/debug/hearth")).resolve()
TIMEOUT = 300
T = TypeVar("T")


def wait_for(probe: Callable[[], T | None], timeout: float = 30) -> T:
    """The first true value of `probe`."""
    deadline = time.monotonic() + timeout
    while not (value := probe()):
        assert time.monotonic() < deadline, f"still waiting after {timeout} s"
        time.sleep(0.02)
    return value


class Response:
    """A response whose body is read on demand. `close` hangs up."""

    def __init__(self, connection: http.client.HTTPConnection) -> None:
        self._connection = connection
        self._raw = connection.getresponse()
        self._text: str | None = None
        self.status = self._raw.status
        self.headers = self._raw.headers

    @property
    def text(self) -> str:
        if self._text is None:
            self._text = self._raw.read().decode()
            self.close()
        return self._text

    def json(self) -> Any:
        return json.loads(self.text)

    def lines(self) -> Iterator[str]:
        """The body's lines, as they arrive."""
        for line in self._raw:
            yield line.decode().rstrip("\r\n")
        self.close()

    def events(self) -> Iterator[Any]:
        """The JSON data of server-sent events, as they arrive."""
        return (json.loads(line[5:]) for line in self.lines() if line.startswith("data:") and line != "data: [DONE]")

    def close(self) -> None:
        self._raw.close()
        self._connection.close()


class Client:
    """Speaks to a loopback port or a Unix socket."""

    def __init__(self, target: int | Path) -> None:
        self.target = target

    def request(self, method: str, path: str, body: Any = None, headers: Mapping[str, str] | None = None) -> Response:
        """Sends `body` as it is if it is bytes, or else as JSON."""
        if isinstance(self.target, int):
            connection = http.client.HTTPConnection("127.0.0.1", self.target, timeout=TIMEOUT)
        else:
            connection = http.client.HTTPConnection("localhost")
            connection.sock = socket.socket(socket.AF_UNIX)
            connection.sock.settimeout(TIMEOUT)
            connection.sock.connect(str(self.target))
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        connection.request(method, path, data, {"Content-Type": "application/json", **(headers or {})})
        return Response(connection)

    def get(self, path: str, headers: Mapping[str, str] | None = None) -> Response:
        return self.request("GET", path, None, headers)

    def post(self, path: str, body: Any = None, headers: Mapping[str, str] | None = None) -> Response:
        return self.request("POST", path, body, headers)

    def call(self, path: str, body: Any = None) -> Any:
        """The JSON of a GET, or with a body of a POST, which must succeed."""
        response = self.get(path) if body is None else self.post(path, body)
        assert response.status == 200, f"{response.status}: {response.text}"
        return response.json()


class Daemon:
    """A user's home with Hearth's default folders in it, and the daemon that runs there.

    `models` are linked into the model folder: paths, or a mapping from model names to paths.
    """

    def __init__(
        self,
        home: Path,
        models: Iterable[Path] | Mapping[str, Path] = (),
        flags: Iterable[object] = (),
        config: str = "",
        env: Mapping[str, str] | None = None,
    ) -> None:
        self.home = home
        self.models_dir = home / ".local/share/hearth/models"
        self.state_dir = home / ".local/state/hearth"
        self.config = home / ".config/hearth/hearth.toml"
        self.socket = home / "hearth/hearth.sock"
        self.flags = [str(flag) for flag in flags]
        outside = ("XDG_", "HEARTH_", "LISTEN_", "NOTIFY_SOCKET", "JOURNAL_STREAM", "HF_HOME", "HF_HUB_CACHE")
        inherited = {key: value for key, value in os.environ.items() if not key.startswith(outside)}
        self.env = {**inherited, "HOME": str(home), "XDG_RUNTIME_DIR": str(home), **(env or {})}
        self.unix = Client(self.socket)
        self.process: subprocess.Popen[bytes] | None = None
        self.models_dir.mkdir(parents=True)
        self.config.parent.mkdir(parents=True)
        self.config.write_text(config)
        (home / "log").touch()
        if isinstance(models, Mapping):
            files = {f"{name}.gguf": path for name, path in models.items()}
        else:
            files = {Path(path).name: path for path in models}
        for name, path in files.items():
            (self.models_dir / name).symlink_to(Path(path).resolve())

    def start(self) -> "Daemon":
        """Starts the daemon, also again after `stop`, and sets `port`, `url` and `tcp`."""
        listen = [] if "--listen" in self.flags else ["--listen", "127.0.0.1:0"]
        with (self.home / "log").open("wb") as log:
            command = [str(BINARY), "serve", *listen, *self.flags]
            process = subprocess.Popen(command, env=self.env, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        self.process = process

        def listening() -> re.Match[str] | None:
            assert process.poll() is None, f"the daemon ended:\n{self.log}"
            return re.search(r"listening on http://\S+:(\d+)\s", self.log)

        self.port = int(wait_for(listening)[1])
        self.url = f"http://127.0.0.1:{self.port}"
        self.tcp = Client(self.port)
        return self

    def stop(self, how: signal.Signals = signal.SIGTERM) -> int:
        """Ends the daemon and gives its exit status."""
        assert self.process
        self.process.send_signal(how)
        try:
            return self.process.wait(TIMEOUT)
        finally:
            self.process.kill()

    @property
    def log(self) -> str:
        """What the daemon has logged since it last started."""
        return (self.home / "log").read_text(errors="replace")

    def holds(self, file: Path) -> bool:
        """Whether it has a file mapped or open that was at this path and has been deleted."""
        assert self.process
        folder, held = Path(f"/proc/{self.process.pid}"), []
        for link in (folder / "fd").iterdir():
            with contextlib.suppress(FileNotFoundError):
                held.append(os.readlink(link))
        return f"{file} (deleted)" in "".join(held) + (folder / "maps").read_text()

    def cli(self, *args: object, stdin: str = "", timeout: float = TIMEOUT) -> subprocess.CompletedProcess[str]:
        """Runs `hearth ARGS` as this home's user."""
        command = [str(BINARY), *map(str, args)]
        return subprocess.run(command, env=self.env, input=stdin, capture_output=True, text=True, timeout=timeout)


@contextlib.contextmanager
def running(*args: Any, **options: Any) -> Iterator[Daemon]:
    """A daemon in a temporary home, from the other arguments of `Daemon`."""
    with tempfile.TemporaryDirectory() as home:
        daemon = Daemon(Path(home), *args, **options).start()
        try:
            yield daemon
        finally:
            daemon.stop()


Serve = Callable[..., Daemon]
