"""Makes docs/images/status.png: a worker dies while the real model answers, and a spare takes over.

    python -m tests.deploy.monitoring.screenshot OUT.png [--dark] [--width PIXELS]

Each worker runs in a UTS namespace of its own, so the picture has no real host name in it.
"""

import argparse
import tempfile
from pathlib import Path

from tests.conftest import REAL_MODEL
from tests.deploy.monitoring.browser import Browser
from tests.deploy.monitoring.cluster import Cluster
from tests.support.processes import eventually

ANONYMOUS = ["unshare", "--user", "--map-root-user", "--uts"]
ANONYMOUS += ["sh", "-c", 'hostname localhost && exec "$@"', "sh"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--dark", action="store_true")
    parser.add_argument("--width", type=int, default=1200)
    options = parser.parse_args()
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder,
        Cluster(REAL_MODEL, "--workers", 3, "--tp", "2,1", "--seed", 1) as cluster,
        Browser(Path(folder)) as browser,
    ):
        workers = [cluster.add_worker(f"worker-{i}", prefix=ANONYMOUS) for i in range(4)]
        placed = cluster.await_ready(4)["workers"]
        browser.emulate(options.width, 720, "dark" if options.dark else "light")
        browser.open(f"{cluster.coordinator.url}/")
        browser.await_texts("#state", ["Ready"])
        browser.enter("#question", "Write a story about a lighthouse keeper.")
        eventually(lambda: len("".join(browser.texts(".answer"))) > 40, "the answer")
        victim = next(w["pid"] for w in placed if w["rank"] == 1)
        next(worker for worker in workers if worker.pid == victim).popen.kill()
        browser.await_texts("#workers .bad", ["Lost"])
        browser.await_texts("#workers .good", ["Serving"] * 3)
        so_far = len(browser.texts(".answer")[0])
        eventually(lambda: len(browser.texts(".answer")[0]) > so_far + 450, "the rest")
        height = browser.evaluate("document.documentElement.scrollHeight")
        browser.emulate(options.width, height, "dark" if options.dark else "light")
        options.out.write_bytes(browser.screenshot())


if __name__ == "__main__":
    main()
