"""The gateway's page in Chromium. The tests share one browser and one gateway, and may run in any order."""

import json
import os
import re
import shutil
import signal
import subprocess
import threading
from types import SimpleNamespace

import pytest

from sparkserve.runtime import supervisor
from sparkserve.store import gateway_keys, servers
from support import commands, gateways, pages, repos
from support.hub import Hub

pytestmark = [pytest.mark.full, pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")]
HOSTILE = "<img src=x onerror=alert(1)>'\"$(id)</pre><script>alert(2)</script>"
WIDE, NARROW = {"width": 1280, "height": 900}, {"width": 360, "height": 700}

# Gives the lowest contrast of any text in view against what lies behind it.
LOWEST_CONTRAST = """() => {
  const canvas = new OffscreenCanvas(1, 1).getContext("2d", { willReadFrequently: true });
  const luminance = colour => {
    canvas.fillStyle = colour;
    canvas.fillRect(0, 0, 1, 1);
    const [r, g, b] = [...canvas.getImageData(0, 0, 1, 1).data].map(v => ((v / 255 + 0.055) / 1.055) ** 2.4);
    return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
  };
  const behind = each => {
    const colour = getComputedStyle(each).backgroundColor;
    return colour === "rgba(0, 0, 0, 0)" ? behind(each.parentElement) : colour;
  };
  const texts = [...document.querySelectorAll("body *")].filter(each => each.checkVisibility() && each.innerText);
  const ratios = texts.map(each => luminance(getComputedStyle(each).color) / luminance(behind(each)));
  return Math.min(...ratios.map(ratio => Math.max(ratio, 1 / ratio)));
}"""


@pytest.fixture(scope="module")
def expect():
    expect = pytest.importorskip("playwright.sync_api").expect
    expect.set_options(timeout=30_000)
    return expect


@pytest.fixture(scope="module")
def shared(expect, tmp_path_factory, model):
    folder = tmp_path_factory.mktemp("page")
    with pytest.MonkeyPatch.context() as monkeypatch, Hub() as hub, pages.open_browser() as browser:
        pages.enter_folder(monkeypatch, folder)
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
        repos.publish(hub)
        tiny, breaks = {"model": str(model())}, {"CHILD_FAIL_WHILE": str(folder / "fault"), "CHILD_SAY": HOSTILE}
        models = {
            "chat": tiny | {"memory": "20GiB", "resident": True, "aliases": [HOSTILE]},
            "sleeper": tiny | {"memory": "50GiB", "ttl": 600},
            "brittle": tiny | {"memory": "50GiB", "env": breaks},
            "remote": {"model": repos.REPO, "memory": "50GiB"},
            "slow": tiny | {"memory": "10GiB", "env": {"CHILD_DELAY": "300"}},
            "art": gateways.build_program(memory="1GiB"),
            "far": {"url": "http://127.0.0.1:1"},
        }
        pages.write_config(models, {"exact": {"model": "chat", "set": {"temperature": 0, "stop": HOSTILE}}})
        keys = {name: gateways.add_key(name, admin=name == "root") for name in ("root", "ann")}
        try:
            gateway = gateways.Gateway.start("--yes").using(keys["root"])
            yield SimpleNamespace(folder=folder, hub=hub, browser=browser, keys=keys, gateway=gateway)
        finally:
            pages.enter_folder(monkeypatch, folder)
            supervisor.stop_servers(servers.list_running())


@pytest.fixture
def visit(shared, monkeypatch):
    """Opens the page with a key. A script error, a broken policy or a request to another site fails the test."""
    pages.enter_folder(monkeypatch, shared.folder)
    opened, faults = [], []

    def open_page(key=shared.keys["root"], viewport=WIDE, **options):
        opened.append(page := shared.browser.new_page(viewport=viewport, **options))
        page.on("pageerror", faults.append)
        page.on("dialog", faults.append)
        page.on("console", lambda line: "Content Security Policy" in line.text and faults.append(line.text))
        page.on("request", lambda sent: sent.url.startswith(shared.gateway.url) or faults.append(sent.url))
        page.goto(shared.gateway.url)
        pages.sign_in(page, key)
        return page

    yield open_page
    for page in opened:
        page.close()
    assert faults == []


def find_card(page, name):
    return page.get_by_role("article", name=name, exact=True)


def press(page, name):
    page.get_by_role("button", name=name, exact=True).click()


@pytest.mark.parametrize(("viewport", "scheme"), [(WIDE, "light"), (NARROW, "dark")])
def test_every_view_fits_and_is_legible_and_names_stay_text(shared, visit, expect, viewport, scheme):
    shared.gateway.ask("sleeper")
    shared.gateway.http.post("/unload", json={"model": "sleeper"})
    page = visit(viewport=viewport, color_scheme=scheme)
    expect(find_card(page, "sleeper")).to_contain_text(re.compile("asleep.*tiny.*generate.*after 10 min", re.S))
    expect(find_card(page, "chat")).to_contain_text(HOSTILE)
    expect(find_card(page, "art")).to_contain_text("a program")
    expect(find_card(page, "far")).to_contain_text("cannot be reached")
    expect(page.locator(".gpu")).to_contain_text(["GPU 0", "GPU 1"])
    expect(page.locator("#presets")).to_contain_text("exact → chat")
    names = page.get_by_role("button").evaluate_all("all => all.map(each => each.ariaLabel ?? each.textContent)")
    assert len(names) == len(set(names))
    for view, sign in (("Machine", "article"), ("Playground", "#model option"), ("Usage", "#recent td")):
        page.get_by_role("link", name=view).click()
        expect(page.locator(sign).first).to_be_attached()
        assert page.evaluate("document.documentElement.scrollWidth") <= viewport["width"]
        assert page.evaluate(LOWEST_CONTRAST) >= 4.5
    expect(page.locator("main img, main script")).to_have_count(0)


def test_a_loan_is_shown_and_so_is_the_load_that_it_keeps_out(shared, visit, expect):
    page, loan = visit(), {"borrower": HOSTILE, "pid": os.getpid(), "gpus": [0, 1], "memory_bytes": 2**40}
    with shared.gateway.http.stream("POST", "/loans", json=loan):
        expect(page.locator(".gpu").last).to_contain_text(f"GiB lent to {HOSTILE}")
        expect(find_card(page, "sleeper").locator(".state")).to_have_text(re.compile("stopped|asleep"))
        find_card(page, "sleeper").locator(".order").click()
        expect(find_card(page, "sleeper").get_by_role("alert")).to_contain_text(f"{HOSTILE} leaves")
    expect(page.locator("#gpus")).not_to_contain_text("lent")
    shared.gateway.ask("sleeper")
    expect(find_card(page, "sleeper").get_by_role("alert")).to_be_hidden()


def test_the_rate_of_a_request_that_does_not_stream(shared, visit, expect):
    shared.gateway.ask("chat")
    page, true_rate = visit(), 7 / 3
    tokens = shared.gateway.ask("chat", "slow:3").json()["usage"]["completion_tokens"]
    assert tokens / 3 == true_rate
    expect(rate := find_card(page, "chat").locator(".rate")).to_have_text(re.compile(r"^\d\.\d+$"))
    assert float(rate.inner_text()) == pytest.approx(true_rate, rel=0.1)
    page.get_by_role("link", name="Usage").click()
    listed = page.locator("#recent tbody tr").first.locator("td").last.inner_text()
    assert float(listed.rstrip("*")) == pytest.approx(true_rate, rel=0.1)


def test_many_presses_hold_no_connection_and_a_download_can_be_cancelled(shared, visit, expect):
    repos.hold_back_weights(shared.hub, gate := threading.Event())
    page = visit(viewport=NARROW)
    card = find_card(page, "remote")
    with page.expect_response("**/load") as loading:
        card.get_by_role("button", name="Load remote").click(click_count=8)
    assert loading.value.status == 202
    expect(card.locator(".state")).to_have_text("downloading")
    expect(card.locator(".amount")).to_contain_text(re.compile(r"of [\d.]+ MiB"))
    assert card.get_by_role("heading").bounding_box()["width"] > 150
    expect(card.get_by_role("button", name="Cancel remote")).to_be_focused()
    page.wait_for_timeout(700)
    page.keyboard.press("Enter")
    expect(card.locator(".state")).to_have_text("stopped")
    gate.set()


def test_a_load_that_must_wait_says_so_and_a_start_can_be_cancelled(visit, expect):
    page = visit()
    press(page, "Load slow")
    expect(find_card(page, "slow").get_by_role("progressbar")).to_be_visible()
    press(page, "Load art")
    expect(find_card(page, "art").locator(".state")).to_have_text("waiting")
    page.wait_for_timeout(700)
    for name in ("art", "slow"):
        press(page, f"Cancel {name}")
        expect(find_card(page, name).locator(".state")).to_have_text("stopped")


def test_a_failure_is_dated_and_cleared_and_logs_are_whole_and_follow(shared, visit, expect):
    (shared.folder / "fault").touch()
    page = visit()
    card, text = find_card(page, "brittle"), page.get_by_role("region", name="Log text")
    press(page, "Load brittle")
    expect(card.locator(".failure")).to_contain_text(re.compile(r"Failed at .*\d:\d\d"))
    (shared.folder / "fault").unlink()
    press(page, "Retry brittle")
    expect(card.locator(".state")).to_have_text("ready")
    expect(card.locator(".failure")).to_be_hidden()
    press(page, "Failed run's log of brittle")
    expect(text).to_contain_text("OutOfMemoryError")
    page.get_by_label("Run", exact=True).select_option("latest")
    expect(text).not_to_contain_text("OutOfMemoryError")
    with servers.locate_log("brittle").open("a") as log:
        log.write(f"{'é' * 50}\n" * 15_000 + "10%\r\x1b[32mthe end\x1b[0m")
    expect(text.locator("pre").last).to_have_text("the end")
    expect(text.locator("pre").last).to_be_in_viewport()
    assert HOSTILE in text.text_content()
    assert text.text_content().count("é") == 50 * 15_000


def test_an_ordinary_key_gets_the_playground_and_its_own_usage(shared, visit, expect):
    shared.gateway.ask("chat")
    page = visit(shared.keys["ann"], NARROW)
    expect(page.get_by_role("link")).to_have_text(["Playground", "Usage"])
    page.get_by_label("Model").select_option("chat")
    page.get_by_label("Message", exact=True).fill(f"echo {HOSTILE}")
    with page.expect_request("**/chat/completions") as sent:
        page.keyboard.press("Enter")
    expect(page.locator(".turn details p")).to_have_text(f"Hm: echo {HOSTILE}")
    expect(page.locator(".answer")).to_have_text(f"echo {HOSTILE}")
    expect(page.locator("#turns")).to_contain_text("7 tokens")

    line = page.locator("#curl").text_content()
    assert shared.keys["ann"] not in page.content()
    env = os.environ | {"SPARKSERVE_API_KEY": shared.keys["ann"]}
    words = subprocess.check_output(["sh", "-c", f'curl() {{ printf "%s\\n" "$@"; }}; {line}'], env=env, text=True)
    assert json.loads(words.splitlines()[-1]) == sent.value.post_data_json
    assert subprocess.check_output(["sh", "-c", line], env=env, text=True).endswith("[DONE]\n\n")

    page.get_by_role("link", name="Usage").click()
    expect(page.locator("#sums tbody td:first-child")).to_have_text(["ann"])


def test_a_wrong_key_and_a_changed_one(visit, expect):
    page = visit("sk-wrong")
    expect(page.get_by_role("alert")).to_contain_text("not accepted")
    pages.sign_in(page, gateways.add_key("brief", admin=True))
    expect(find_card(page, "chat")).to_be_visible()
    gateway_keys.remove_key("brief")
    expect(page.get_by_role("alert")).to_contain_text("no longer works")
    expect(find_card(page, "chat")).to_be_hidden()


def test_a_frozen_gateway_and_a_gone_one(shared, visit, expect):
    page = visit(viewport=NARROW)
    warning, state = page.locator("#trouble"), find_card(page, "chat").locator(".state")
    find_card(page, "far").scroll_into_view_if_needed()
    os.kill(pid := servers.find_gateway().pid, signal.SIGSTOP)
    try:
        expect(warning).to_contain_text("frozen")
    finally:
        os.kill(pid, signal.SIGCONT)
    expect(state).to_have_text("ready")
    supervisor.stop_servers(servers.list_running())
    expect(warning).to_contain_text("may have stopped")
    expect(warning).to_be_in_viewport()
    expect(state).to_have_text("unknown")
    commands.run("serve", "-d", "--yes", "--port", shared.gateway.url.rpartition(":")[2])
    expect(warning).to_be_hidden()
