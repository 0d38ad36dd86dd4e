"""Changes to the configuration and the plugins, while the daemon runs."""

import json
import os
import shutil
import signal
from pathlib import Path

from harness import BINARY, Daemon, Serve, wait_for

from .talk import GREETING, ask, ramble, request


def knows(daemon: Daemon, name: str) -> bool:
    return daemon.unix.get(f"/v1/models/{name}").status == 200


def about(daemon: Daemon) -> dict:
    return daemon.unix.call("/status")["daemon"]


def test_each_way_of_saving_applies_and_drops_no_request(serve: Serve, actor: Path) -> None:
    daemon = serve([actor])
    config, other = daemon.config, daemon.home / "elsewhere.toml"
    running = ramble(daemon.tcp)

    def by_rename(text: str) -> None:
        other.write_text(text)
        other.rename(config)

    def as_link(text: str) -> None:
        other.write_text(text)
        config.unlink()
        config.symlink_to(other)

    def in_new_folder(text: str) -> None:
        shutil.rmtree(config.parent)
        config.parent.mkdir()
        config.write_text(text)

    def from_windows(text: str) -> None:
        config.write_text(text, encoding="utf-8-sig", newline="\r\n")

    for number, save in enumerate(
        [config.write_text, by_rename, as_link, other.write_text, in_new_folder, from_windows]
    ):
        save(f'[aliases]\nname{number} = "actor"\n')
        wait_for(lambda: knows(daemon, f"name{number}"))  # noqa: B023
    assert ask(daemon.tcp, model="name5") == GREETING and not knows(daemon, "name0")
    status = daemon.unix.call("/status")
    assert (status["counters"]["loads"], status["counters"]["failed"], status["models"][0]["running"] > 0) == (
        1,
        0,
        True,
    )
    running.close()


def test_sighup_reads_a_change_that_no_watcher_sees(serve: Serve, actor: Path) -> None:
    daemon = serve([actor], start=False)
    (daemon.home / "hard-link").hardlink_to(daemon.config)
    daemon.start()
    (daemon.home / "hard-link").write_text('aliases.new = "actor"')
    daemon.process.send_signal(signal.SIGHUP)
    wait_for(lambda: knows(daemon, "new"))


def test_a_bad_or_missing_file_leaves_the_last_good_one(serve: Serve, actor: Path) -> None:
    daemon = serve([actor], config='api_keys = "k"\naliases.kept = "actor"')
    daemon.config.write_text("# mine\nvram_mb = 4000\n")
    error = f"{daemon.config}:2: unknown key `vram_mb`; did you mean `vram_mib`?"
    assert wait_for(lambda: about(daemon)["config_error"]) == error
    check = daemon.cli("config", "check")
    assert check.returncode == 1 and error in check.stderr
    assert error in daemon.cli("ps").stdout and error in daemon.log

    daemon.config.unlink()
    wait_for(lambda: "cannot read" in about(daemon)["config_error"])
    assert knows(daemon, "kept") and daemon.tcp.get("/v1/models").status == 401

    daemon.config.write_text("")
    wait_for(lambda: about(daemon)["config_error"] is None)
    assert not knows(daemon, "kept") and daemon.tcp.get("/v1/models").status == 200


def test_a_model_reloads_only_after_its_requests_and_a_restart_is_announced(serve: Serve, actor: Path) -> None:
    daemon = serve([actor], flags=["--threads", 1])
    events = ramble(daemon.tcp, max_tokens=600)
    daemon.config.write_text('state_dir = "new"\nthreads = 2\nvram_mib = 0\n[models.actor]\ncontext = 100\n')
    assert wait_for(lambda: about(daemon)["needs_restart"]) == ["state_dir"]
    assert list(events)[-1]["choices"][0]["finish_reason"] == "length"
    assert "> 100 maximum" in daemon.tcp.post("/v1/chat/completions", request("hello " * 100)).text
    assert ask(daemon.tcp) == GREETING
    status = json.loads(daemon.cli("ps", "--json").stdout)
    assert (status["counters"]["loads"], status["models"][0]["context"]) == (2, 100)
    assert "configuration reloaded: vram_mib, models\n" in daemon.log


def test_an_edited_template_applies(serve: Serve, actor: Path, tmp_path: Path) -> None:
    template = tmp_path / "chat.jinja"
    template.write_text("{{ raise_exception('first') }}")
    daemon = serve([actor], config=f"template = '{template}'")
    assert "first" in daemon.tcp.post("/v1/chat/completions", request()).text
    template.write_text("{{ raise_exception('second') }}")
    wait_for(lambda: "second" in daemon.tcp.post("/v1/chat/completions", request()).text)


def test_models_and_plugins_that_appear_are_taken_up(serve: Serve, actor: Path) -> None:
    daemon = serve()
    shutil.copy(actor, daemon.models_dir)
    assert ask(daemon.tcp) == GREETING

    bundled, folder = about(daemon)["plugins"], daemon.models_dir.with_name("plugins")
    folder.mkdir()
    added = Path(shutil.copy(BINARY.with_name("libhearth_plugin_llama.so"), folder / "mine.so"))
    wait_for(lambda: about(daemon)["plugins"] == ["llama", *bundled])
    assert ask(daemon.tcp) == GREETING

    added.chmod(0o666)
    wait_for(lambda: about(daemon)["refused_plugins"])
    assert "other users can write to it" in daemon.cli("ps").stdout
    assert ask(daemon.tcp) == GREETING


def test_a_model_whose_file_goes_is_let_go_without_a_request(serve: Serve, actor: Path) -> None:
    daemon = serve()
    folder, elsewhere = daemon.models_dir, daemon.home / "elsewhere"
    elsewhere.mkdir()

    def loaded() -> list[str]:
        return [model["name"] for model in daemon.unix.call("/status")["models"]]

    def place(path: Path) -> Path:
        path.parent.mkdir(parents=True, exist_ok=True)
        return Path(shutil.copy2(actor, path))

    nested, plain, target = place(folder / "owner/repo/nested.gguf"), place(folder / "plain.gguf"), elsewhere / "blob"
    (folder / "linked.gguf").symlink_to(place(target))
    os.utime(place(folder / "shadowed.gguf"), (0, 0))
    place(folder / "last.gguf")
    changes = {
        "nested": lambda: shutil.rmtree(folder / "owner"),
        # The copy has the same size and time.
        "plain": lambda: place(elsewhere / "copy").replace(plain),
        "linked": target.unlink,
        "shadowed": lambda: place(folder / "new/shadowed.gguf"),
        "last": lambda: daemon.config.write_text('models_dir = "absent"'),
    }
    assert [ask(daemon.tcp, model=name) for name in changes] == [GREETING] * len(changes)
    for name, change in changes.items():
        assert name in loaded()
        change()
        wait_for(lambda: name not in loaded())  # noqa: B023
    wait_for(lambda: not any(map(daemon.holds, [nested, plain, target])))
