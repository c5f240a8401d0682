"""A coordinator that sends what a test tells it to, and keeps what its workers say."""

import functools
import queue
import subprocess
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
from google.protobuf import descriptor_pb2, message_factory

from tests.support.processes import PATIENCE_S, ROOT, eventually


@functools.cache
def messages():
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder) / "descriptors"
        flags = ["--include_imports", f"--descriptor_set_out={out}", f"-I{ROOT / 'proto'}"]
        subprocess.run(["protoc", *flags, "anyshard/v1/cluster.proto"], check=True)
        files = descriptor_pb2.FileDescriptorSet.FromString(out.read_bytes()).file
    return {name.split(".")[-1]: cls for name, cls in message_factory.GetMessages(files).items()}


class Call:
    """One worker's Join. It is given a lease for each heartbeat, unless `silent`."""

    def __init__(self, requests, lease_s):
        self.registration = next(requests).registration
        self.silent = False
        self.heartbeats = []
        self.ended = threading.Event()
        self.outbox = queue.Queue()
        self._lease = {"worker": 1, "seconds": lease_s}
        self._inbox = []
        self.send(lease=self._lease)
        threading.Thread(target=self._read, args=[requests], daemon=True).start()

    def _read(self, requests):
        try:
            for message in requests:
                if not message.HasField("heartbeat"):
                    self._inbox.append(message)
                    continue
                self.heartbeats.append(message)
                if not self.silent:
                    self.send(lease=self._lease)
        except grpc.RpcError:
            pass
        self.ended.set()
        self.hang_up()

    def send(self, **fields):
        self.outbox.put(messages()["CoordinatorMessage"](**fields))

    def hang_up(self):
        self.outbox.put(None)

    def expect(self, kind):
        """Takes the oldest message of this kind, once there is one."""

        def probe():
            for index, message in enumerate(self._inbox):
                if message.HasField(kind):
                    return [getattr(self._inbox.pop(index), kind)]
                assert not message.HasField("failure"), message.failure.message
            return None

        return eventually(probe, kind)[0]

    def heartbeat(self, accept=lambda message: True, since=None):
        """Waits for an acceptable one that was made after this call, or after `since` others."""
        first = 1 + (len(self.heartbeats) if since is None else since)
        return eventually(lambda: [*filter(accept, self.heartbeats[first:])], "a heartbeat")[0]


class ScriptedCoordinator:
    def __init__(self):
        self.lease_s = PATIENCE_S
        self.refusal = None  # A status code.
        self._calls = queue.Queue()
        join = grpc.stream_stream_rpc_method_handler(
            self._join,
            messages()["WorkerMessage"].FromString,
            messages()["CoordinatorMessage"].SerializeToString,
        )
        self._server = grpc.server(
            ThreadPoolExecutor(8),
            [grpc.method_handlers_generic_handler("anyshard.v1.Cluster", {"Join": join})],
            options=[("grpc.so_reuseport", 0)],
        )
        self.address = f"127.0.0.1:{self._server.add_insecure_port('127.0.0.1:0')}"

    def _join(self, requests, context):
        if self.refusal:
            context.abort(self.refusal, "not this one")
        call = Call(requests, self.lease_s)
        self._calls.put(call)
        yield from iter(call.outbox.get, None)

    def accept(self):
        """The next registration, once the worker has had its lease."""
        call = self._calls.get(timeout=PATIENCE_S)
        call.contact = call.expect("contact")
        return call

    def __enter__(self):
        self._server.start()
        return self

    def __exit__(self, *_):
        self._server.stop(None).wait()
