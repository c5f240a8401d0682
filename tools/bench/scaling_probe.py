"""Measures a link over TCP, with a process at each end. Imports nothing of the project's.

scaling_probe.py answer ADDRESS       Prints its port, and serves one prober.
scaling_probe.py probe ADDRESS PORT   Prints the round trip in seconds, and bytes a second.
"""

import socket
import statistics
import sys
import time

PINGS = 200
BURST_BYTES = 4 << 20  # About what a prefill sends at once.
BURSTS = 5
TIMEOUT_S = 60
MESSAGES = [1] * PINGS + [BURST_BYTES] * BURSTS


def receive(peer: socket.socket, buffer: memoryview) -> None:
    while buffer:
        if not (count := peer.recv_into(buffer)):
            raise SystemExit("the other end closed the connection")
        buffer = buffer[count:]


def answer(address: str) -> None:
    with socket.create_server((address, 0)) as server:
        print(server.getsockname()[1], flush=True)
        peer, _ = server.accept()
    with peer:
        peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        buffer = memoryview(bytearray(BURST_BYTES))
        for size in MESSAGES:
            receive(peer, buffer[:size])
            peer.sendall(b".")


def probe(address: str, port: str) -> None:
    times = []
    with socket.create_connection((address, int(port))) as peer:
        peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        buffer = memoryview(bytearray(BURST_BYTES))
        for size in MESSAGES:
            start = time.perf_counter()
            peer.sendall(buffer[:size])
            receive(peer, buffer[:1])
            times.append(time.perf_counter() - start)
    print(statistics.median(times[:PINGS]), BURST_BYTES / statistics.median(times[PINGS:]))


if __name__ == "__main__":
    socket.setdefaulttimeout(TIMEOUT_S)
    if sys.argv[1] == "answer":
        answer(*sys.argv[2:])
    else:
        probe(*sys.argv[2:])
