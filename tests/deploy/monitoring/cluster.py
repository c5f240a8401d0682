"""A coordinator and named workers, which nothing starts again when they are killed."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

from tests.support.http_client import web_client
from tests.support.processes import Process, Server, eventually


class Cluster(contextlib.ExitStack):
    def __init__(self, model, *flags, key=None, port=0):
        super().__init__()
        self._admission = ["--cluster-token", "for workers"] if key else []
        flags = [*flags, "--port", port, "--max-model-len", 1024, "--max-num-seqs", 4]
        if key:
            flags += ["--api-key", key, *self._admission]
        self.coordinator = self.enter_context(Server(model, *flags, command="coordinator"))
        self.web = self.enter_context(web_client(self.coordinator))
        if key:
            self.web.headers["Authorization"] = f"Bearer {key}"

    def add_worker(self, name, **options):
        flags = ["--coordinator", self.coordinator.grpc_address, "--name", name, "--threads", 1]
        return self.enter_context(Process("worker", *flags, *self._admission, **options))

    def status(self):
        return self.web.get("/v1/cluster").raise_for_status().json()

    def await_ready(self, workers):
        """Returns the status, once the cluster is ready with this many live workers."""

        def probe():
            status = self.status()
            return status["state"] == "ready" and len(status["workers"]) == workers and status

        return eventually(probe, f"readiness with {workers} workers")

    @contextlib.contextmanager
    def load(self):
        """Sends one request after another, all of which must succeed."""
        done = threading.Event()
        body = {"prompt": "word " * 40, "max_tokens": 8, "ignore_eos": True}
        body["allowed_token_ids"] = [100]  # It repeats itself, so that look-up has guesses.

        def send():
            while not done.wait(0.02):
                self.web.post("/v1/completions", json=body).raise_for_status()

        with ThreadPoolExecutor() as pool:
            sender = pool.submit(send)
            try:
                yield
            finally:
                done.set()
                sender.result()
