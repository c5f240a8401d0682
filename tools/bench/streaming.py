"""Times the loading of workers that have the model's files, and of workers that stream them.

Workers reach the coordinator through a relay on loopback, which delays both directions.

    python -m tools.bench.streaming MODEL --round-trip-ms 0 1 10
"""

import argparse
import contextlib
import queue
import socket
import tempfile
import threading
import time
from collections.abc import Callable

from tests.support.processes import Process, Server


def background(function: Callable[..., None], *arguments: object) -> None:
    threading.Thread(target=function, args=arguments, daemon=True).start()


def forward(source: socket.socket, sink: socket.socket, delay_s: float) -> None:
    pending: queue.SimpleQueue[tuple[float, bytes] | None] = queue.SimpleQueue()

    def send() -> None:
        with contextlib.suppress(OSError):
            while item := pending.get():
                due, data = item
                time.sleep(max(0, due - time.monotonic()))
                sink.sendall(data)

    sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    background(send)
    with contextlib.suppress(OSError):
        while data := source.recv(1 << 20):
            pending.put((time.monotonic() + delay_s, data))
    pending.put(None)


def relay(listener: socket.socket, port: int, delay_s: float) -> None:
    with contextlib.suppress(OSError):
        while True:
            near, _ = listener.accept()
            far = socket.create_connection(("127.0.0.1", port))
            background(forward, near, far, delay_s)
            background(forward, far, near, delay_s)


def load_s(model: str, ranks: int, round_trip_ms: float, *worker_flags: str) -> float:
    """From the start of the workers until the cluster is ready."""
    flags = ["--tp", ranks, "--workers", ranks, "--threads", 1, "--max-model-len", 512]
    with contextlib.ExitStack() as stack:
        coordinator = stack.enter_context(Server(model, *flags, command="coordinator"))
        port = int(coordinator.grpc_address.rpartition(":")[2])
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        background(relay, listener, port, round_trip_ms / 2000)
        address = f"127.0.0.1:{listener.getsockname()[1]}"
        start = time.monotonic()
        for _ in range(ranks):
            stack.enter_context(Process("worker", "--coordinator", address, *worker_flags))
        coordinator.ready()
        return time.monotonic() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--ranks", type=int, default=1)
    parser.add_argument("--round-trip-ms", type=float, nargs="+", default=[0, 1, 10])
    options = parser.parse_args()
    print("| Round trip | Own files | Streamed |\n|---|---|---|")
    with tempfile.TemporaryDirectory() as empty:
        for ms in options.round_trip_ms:
            own = load_s(options.model, options.ranks, ms)
            streamed = load_s(options.model, options.ranks, ms, "--model-path", empty)
            print(f"| {ms:g} ms | {own:.2f} s | {streamed:.2f} s |", flush=True)


if __name__ == "__main__":
    main()
