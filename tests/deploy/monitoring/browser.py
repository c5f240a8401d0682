"""Headless Chromium, driven over the pipes of its DevTools protocol."""

import base64
import contextlib
import itertools
import json
import os
import signal
import socket
import subprocess

from tests.support.processes import PATIENCE_S, eventually
from tests.support.tools import tool

FLAGS = [
    "--headless",
    "--remote-debugging-pipe",
    "--disable-gpu",
    "--disable-lcd-text",
    "--no-first-run",
    # Nothing but the server under test can be reached, by the page or by Chromium itself.
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    "--no-proxy-server",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-extensions",
    "--disable-sync",
]


class Browser(contextlib.ExitStack):
    """One tab."""

    def __init__(self, folder):
        super().__init__()
        flags = [*FLAGS, f"--user-data-dir={folder / 'profile'}"]
        if os.geteuid() == 0:
            flags.append("--no-sandbox")  # It does not start as root otherwise.
        # Chromium reads commands from descriptor 3 and answers on 4.
        command = ["sh", "-c", 'exec "$@" 3<&0 4>&0 </dev/null', "sh", tool("chromium"), *flags]
        self._socket, theirs = socket.socketpair()
        self.enter_context(self._socket).settimeout(PATIENCE_S)
        with theirs, (folder / "chromium.log").open("w") as log:
            process = subprocess.Popen(
                [*command, "about:blank"],
                stdin=theirs,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        self.enter_context(process)
        self.callback(os.killpg, process.pid, signal.SIGKILL)
        self._unread = b""
        self._ids = itertools.count(1)
        self._events = []
        self._session = {}
        target = self.call("Target.createTarget", url="about:blank")
        self._session = self.call("Target.attachToTarget", flatten=True, **target)
        for domain in ["Runtime", "Network", "Log"]:
            self.call(f"{domain}.enable")

    def _receive(self):
        while b"\0" not in self._unread:
            data = self._socket.recv(1 << 20)
            assert data, "Chromium has ended"
            self._unread += data
        message, self._unread = self._unread.split(b"\0", 1)
        return json.loads(message)

    def call(self, method, **params):
        request = {"id": next(self._ids), "method": method, "params": params, **self._session}
        self._socket.sendall(json.dumps(request).encode() + b"\0")
        while (message := self._receive()).get("id") != request["id"]:
            self._events.append(message)
        assert "error" not in message, message
        return message["result"]

    def events(self, method):
        self.evaluate("0")
        return [event["params"] for event in self._events if event.get("method") == method]

    def open(self, url):
        self.call("Page.navigate", url=url)
        loaded = f"location.href === {json.dumps(url)} && document.readyState === 'complete'"
        eventually(lambda: self.evaluate(loaded), url)

    def emulate(self, width, height, scheme="light"):
        metrics = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
        self.call("Emulation.setDeviceMetricsOverride", **metrics)
        feature = {"name": "prefers-color-scheme", "value": scheme}
        self.call("Emulation.setEmulatedMedia", features=[feature])

    def evaluate(self, script):
        reply = self.call("Runtime.evaluate", expression=script, returnByValue=True)
        assert "exceptionDetails" not in reply, reply
        return reply["result"].get("value")

    def texts(self, selector):
        """The text of each visible element that matches."""
        found = f"[...document.querySelectorAll({json.dumps(selector)})]"
        return self.evaluate(f"{found}.filter(e => e.checkVisibility()).map(e => e.textContent)")

    def await_texts(self, selector, expected):
        """Waits for these texts, in any order."""
        what = f"{expected} in {selector}"
        eventually(lambda: sorted(self.texts(selector)) == sorted(expected), what)

    def enter(self, selector, text):
        """Types into a field and presses Enter."""
        self.evaluate(f"document.querySelector({json.dumps(selector)}).focus()")
        self.call("Input.insertText", text=text)
        key = {"key": "Enter", "windowsVirtualKeyCode": 13}
        self.call("Input.dispatchKeyEvent", type="keyDown", text="\r", **key)
        self.call("Input.dispatchKeyEvent", type="keyUp", **key)

    def click(self, selector):
        self.evaluate(f"document.querySelector({json.dumps(selector)}).click()")

    def screenshot(self):
        return base64.b64decode(self.call("Page.captureScreenshot")["data"])
