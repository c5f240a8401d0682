"""The page at /, as it is served and in headless Chromium."""

import base64
import hashlib
import json
import re

import pytest

from tests.deploy.monitoring.browser import Browser
from tests.deploy.monitoring.cluster import Cluster
from tests.support.http_client import web_client
from tests.support.processes import eventually

KEY = "sesame"
MARKUP = "<img src=x onerror=document.title=1><b>&amp;</b>"
DUMMY = ["--load-format", "dummy"]
# No model says on demand what a test needs, so this answers the page's chat in its place, a byte
# at a time. The stream stays open until it is aborted.
SCRIPTED_CHAT = """(text => {
  const real = fetch;
  window.fetch = async (path, options) => {
    if (path !== "v1/chat/completions") return real(path, options);
    window.fetch = real;
    return new Response(new ReadableStream({start(stream) {
      for (const byte of new TextEncoder().encode(text)) stream.enqueue(Uint8Array.of(byte));
      options.signal.onabort = () => stream.error(options.signal.reason);
    }}));
  };
})"""


def script_chat(browser, *events):
    text = ": keep-alive\n\n"
    text += "".join(f"data: {json.dumps(event, ensure_ascii=False)}\n\n" for event in events)
    browser.evaluate(f"{SCRIPTED_CHAT}({json.dumps(text)})")
    browser.click("#clear")
    browser.enter("#question", "Go on")


@pytest.fixture
def browser(tmp_path):
    with Browser(tmp_path) as browser:
        browser.emulate(1200, 800)
        yield browser
        assert not browser.events("Runtime.exceptionThrown")
        entries = [event["entry"] for event in browser.events("Log.entryAdded")]
        assert not [entry for entry in entries if entry["source"] == "security"]


@pytest.fixture
def greedy_model(tiny_model, tmp_path):
    """A model with dummy weights, which always gives the same answer."""
    folder = tmp_path / "model"
    folder.mkdir()
    for path in tiny_model.iterdir():
        (folder / path.name).symlink_to(path)
    (folder / "generation_config.json").write_text('{"temperature": 0}')
    return folder


def test_the_page_needs_no_key_and_its_policy_admits_only_itself(tiny_model):
    with (
        Cluster(tiny_model, *DUMMY, "--workers", 1, key=KEY) as cluster,
        web_client(cluster.coordinator) as stranger,
    ):
        page = stranger.get("/").raise_for_status()
    assert page.headers["Content-Type"] == "text/html; charset=utf-8"
    policy = dict(
        part.split(" ", 1) for part in page.headers["Content-Security-Policy"].split("; ")
    )
    assert (policy["default-src"], policy["connect-src"]) == ("'none'", "'self'")
    for tag in ["script", "style"]:
        [source] = re.findall(rf"<{tag}\b[^>]*>(.*?)</{tag}>", page.text, re.DOTALL)
        digest = base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()
        assert policy[f"{tag}-src"] == f"'sha256-{digest}'"
    assert re.findall(r"https?://[^'\"]*", page.text) == ["http://www.w3.org/2000/svg"]


@pytest.mark.full
def test_the_page_before_and_after_a_worker_is_lost(greedy_model, browser):
    flags = [*DUMMY, "--workers", 3, "--tp", "2,1", "--served-model-name", MARKUP]
    with Cluster(greedy_model, *flags) as cluster:
        url = f"{cluster.coordinator.url}/"
        browser.open(url)
        browser.await_texts("#state", ["Waiting"])
        assert browser.texts("#model") == [MARKUP]
        assert browser.texts("#workers td") == ["No worker has joined."]

        workers = {name: cluster.add_worker(name) for name in ["kept", MARKUP, "killed"]}
        placed = cluster.await_ready(3)["workers"]
        browser.await_texts("#workers .pill", ["Serving"] * 3)
        assert browser.texts("#state") == ["Ready"]
        for stage in [0, 1]:
            ranks = sorted((w for w in placed if w["stage"] == stage), key=lambda w: w["rank"])
            column = f".stage:nth-child({stage + 1})"
            assert browser.texts(f"{column} bdi") == [worker["name"] for worker in ranks]
            begin, end = ranks[0]["layers"]
            shown = re.findall(r"\d+", browser.texts(f"{column} h3")[0])
            assert [int(shown[1]), int(shown[-1])] == [begin, end - 1]
        with cluster.load():
            eventually(lambda: browser.texts("#figures .value")[0] not in "–0", "a token rate")
            eventually(lambda: len(browser.texts(".load")) == 3, "each rank's load")

        workers["killed"].popen.kill()
        browser.await_texts("#workers .pill", ["Serving", "Serving", "Lost"])
        assert browser.texts("#workers tr:has(.bad) th > bdi") == ["killed"]
        browser.await_texts(".slice bdi", ["kept", MARKUP])
        browser.await_texts("#figures .card:last-child .value", ["1"])

        body = {"messages": [], "max_tokens": 24}
        browser.evaluate("document.getElementById('limit').value = 24")
        for turn, question in enumerate([MARKUP, "And then?"], 1):
            browser.enter("#question", question)
            eventually(lambda turn=turn: len(browser.texts("[aria-busy=false]")) == turn)
            body["messages"].append({"role": "user", "content": question})
            [choice] = cluster.web.post("/v1/chat/completions", json=body).json()["choices"]
            body["messages"].append({"role": "assistant", "content": choice["message"]["content"]})
        assert browser.texts(".user, .answer") == [one["content"] for one in body["messages"]]
        assert browser.evaluate("document.querySelectorAll('img, b').length") == 0

        backgrounds = set()
        for width, scheme in [(320, "light"), (1600, "dark")]:
            browser.emulate(width, 800, scheme)
            assert browser.evaluate("document.documentElement.scrollWidth") <= width
            backgrounds.add(browser.evaluate("getComputedStyle(document.body).backgroundColor"))
        assert len(backgrounds) == 2
        controls = {"button", "textbox", "combobox", "region", "log", "image"}
        nodes = browser.call("Accessibility.getFullAXTree")["nodes"]
        names = [node["name"]["value"] for node in nodes if node["role"]["value"] in controls]
        assert "Message" in names
        assert all(names)

        workers["kept"].popen.terminate()
        browser.await_texts("#workers .pill", ["Serving", "Drained", "Lost"])
        workers[MARKUP].popen.kill()
        browser.await_texts(".slice.gone bdi", [MARKUP])
        browser.await_texts("#state", ["Waiting"])
        assert browser.texts("#notice")[0]

    requests = [event["request"]["url"] for event in browser.events("Network.requestWillBeSent")]
    assert f"{url}v1/cluster" in requests
    assert all(request.startswith((url, "data:")) for request in requests)


@pytest.mark.full
def test_the_page_asks_for_the_key_and_outlasts_its_server(tiny_model, browser):
    flags = [*DUMMY, "--workers", 1, "--tp", 1]
    with Cluster(tiny_model, *flags, key=KEY) as cluster:
        cluster.add_worker("first")
        cluster.await_ready(1)
        cluster.add_worker("second")
        browser.open(f"{cluster.coordinator.url}/")
        browser.await_texts("#state", ["Needs a key"])
        assert not browser.texts("#content")
        browser.enter("#key", "wrong ключ")
        eventually(lambda: "The key was refused" in browser.texts("#notice")[0])
        browser.enter("#key", f" {KEY} ")
        browser.await_texts("#workers .pill", ["Serving", "Spare"])
        assert not browser.texts("#unlock")

        browser.enter("#question", "word " * 2000)
        [refusal] = eventually(lambda: browser.texts(".note.bad"))
        assert "1024" in refusal.replace(",", "")

        said = f"{MARKUP}\n日本語"
        delta = {"choices": [{"delta": {"reasoning": MARKUP, "content": said}}]}
        script_chat(browser, delta, {"error": {"message": MARKUP, "code": 503}})
        browser.await_texts("[aria-busy=false] p", [MARKUP, said, f"{MARKUP}."])
        assert browser.evaluate("document.querySelectorAll('img, b').length") == 0
        script_chat(browser, delta)
        browser.await_texts("[aria-busy=true] .answer", [said])
        browser.click("#stop")
        browser.await_texts(".note", ["Stopped."])

        cluster.coordinator.popen.kill()
        browser.await_texts("#state", ["Unreachable"])
        assert browser.texts(".stale .slice bdi") == ["first"]
        browser.enter("#question", "Hello?")
        browser.await_texts(".note.bad", ["The connection to the server failed."])

        port = cluster.coordinator.url.rsplit(":", 1)[1]
        with Cluster(tiny_model, *flags, key=KEY, port=port):
            browser.await_texts("#state", ["Waiting"])
            assert not browser.texts(".stale")
            assert browser.texts("#workers td") == ["No worker has joined."]
