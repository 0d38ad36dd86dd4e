"""The page at `/`, in Chromium. With $HEARTH_SCREENSHOTS naming a folder, each test leaves a picture there."""

import os
import random
import shutil
from collections.abc import Iterator
from pathlib import Path

import pytest
from harness import Serve, wait_for
from playwright.sync_api import Browser, Page, expect, sync_playwright

from .talk import GREETING, ask

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs Chromium")
expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser() -> Iterator[Browser]:
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=["--disable-gpu", "--disable-quic"])


@pytest.fixture
def page(browser: Browser, request: pytest.FixtureRequest) -> Iterator[Page]:
    page = browser.new_page(viewport={"width": 1280, "height": 860})
    faults: list[object] = []
    page.on("pageerror", lambda error: faults.append(error))
    page.on("console", lambda message: faults.append(message) if "Security Policy" in message.text else None)
    yield page
    if folder := os.environ.get("HEARTH_SCREENSHOTS"):
        page.screenshot(path=Path(folder, f"{request.node.name}.png"), full_page=True)
    page.close()
    assert not faults


def say(page: Page, text: str) -> None:
    page.get_by_label("Message").fill(text)
    page.keyboard.press("Enter")


def test_chat(page: Page, serve: Serve, actor: Path) -> None:
    daemon = serve({"<i>actor": actor})
    page.goto(daemon.url)
    expect(page.get_by_label("Model")).to_have_value("<i>actor")
    say(page, "hello")
    expect(page.locator(".answer")).to_have_text(GREETING)
    page.get_by_text("Thinking").click()
    expect(page.get_by_text("A greeting.")).to_be_visible()
    expect(page.locator("#models")).to_contain_text("<i>actorCPU")

    say(page, "show <u>markup</u>")
    expect(page.locator(".answer").last).to_have_text("Use <img src=x> like so:<b>bold</b>Done.")
    expect(page.locator("pre")).to_have_text("<b>bold</b>")
    expect(page.locator("#chat :is(img, b, u), i")).to_have_count(0)
    expect(page.get_by_role("button", name="Send")).to_be_visible()

    say(page, "ramble")
    expect(page.locator(".answer").last).to_contain_text("on and on")
    page.get_by_role("button", name="Stop").click()
    wait_for(lambda: daemon.unix.call("/status")["counters"]["cancelled"] == 1)
    expect(page.locator("#write")).not_to_have_text("–")


def test_a_key_is_asked_for_on_a_phone(page: Page, serve: Serve, actor: Path) -> None:
    page.set_viewport_size({"width": 390, "height": 800})
    page.goto(serve([actor], config='api_keys = "secret"\ncontext = 100').url)
    page.get_by_label("API key").fill("secret")
    page.get_by_role("button", name="Sign in").click()
    expect(page.get_by_label("Model")).to_have_value("actor")
    say(page, "hello " * 30)
    expect(page.locator("#chat .error")).to_contain_text("prompt is too long")
    assert page.evaluate("document.documentElement.scrollWidth") == 390


def test_gpu_figures_from_a_mocked_status(page: Page, serve: Serve, actor: Path) -> None:
    daemon = serve([actor])
    ask(daemon.tcp)
    status = daemon.tcp.call("/status")
    layers = ["".join(random.Random(layer).sample("1" * 64 + "0" * 192, 256)) for layer in range(40)]
    memory = {"budget_bytes": 8 << 30, "dense_bytes": 2 << 30, "expert_bytes": 5 << 30, "state_bytes": 600 << 20}
    uses = {"hits": 800, "cpu_misses": 150, "link_misses": 50}
    status["models"][0] |= {"on_card": True, "write_rate": 123.4, "read_rate": 133_130}
    status["models"][0]["placement"]["card"] = {"name": "Mock card", "residency": layers, **memory, **uses}
    status["counters"] |= {"guessed_tokens": 200, "accepted_tokens": 150}
    page.route("**/status", lambda route: route.fulfill(json=status))
    page.emulate_media(color_scheme="dark")
    page.goto(daemon.url)
    for text in ["experts 5.0 GiB", "state 600 MiB", "other 424 MiB", "25.0% resident", "on the GPU 80.0%"]:
        expect(page.locator("#cards")).to_contain_text(text)
    expect(page.locator("#write")).to_have_text("123")
    expect(page.locator("#guesses")).to_have_text("75.0%")
    assert page.evaluate("[...document.querySelectorAll('.figures b')].every(b => b.scrollWidth <= b.clientWidth)")
    pixels = "document.querySelector('canvas').getContext('2d').getImageData(0, 0, 256, 40).data"
    assert page.evaluate(f"{pixels}.filter((_, at) => at % 4 == 3).map(Boolean).join('')") == "".join(layers)
