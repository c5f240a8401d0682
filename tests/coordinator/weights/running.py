"""A server whose weights can change, with a client of each kind."""

import contextlib

import grpc
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.e2e.checkpoints import Recipe
from tests.e2e.clients import ENDLESS
from tests.support.http_client import web_client
from tests.support.processes import Server
from tests.support.rpc import Rpc, as_dict
from tests.worker.adapters.serving import request, scored

RECIPE = Recipe("qwen3", {"num_hidden_layers": 2}, many_files=True)
FLAGS = ["--dtype", "float32", "--threads", 1, "--served-model-name", "base"]


class Running(contextlib.ExitStack):
    def __init__(self, model, *flags, root=None, **options):
        super().__init__()
        roots = ["--lora-root", root, "--weights-root", root] if root else []
        self.server = self.enter_context(Server(model, *FLAGS, *roots, *flags, **options))
        if options.get("command") != "coordinator":
            self.server.ready()
        self.rpc = self.enter_context(Rpc(self.server.grpc_address))
        self.web = self.enter_context(web_client(self.server))

    def admin(self, method, **fields):
        fields = {name: str(value) if name == "path" else value for name, value in fields.items()}
        return as_dict(self.rpc.start(f"Admin/{method}", fields))

    def update(self, path, **fields):
        return self.admin("UpdateWeights", path=path, **fields)["version"]

    def answer(self, model="", count=24):
        """The versions that a reply names, and its scored tokens."""
        replies = self.rpc.generate(**request(model, count))
        first, last = (
            (r["weight_version"], r["adapter_version"]) for r in (replies[0], replies[-1])
        )
        assert first == last
        return first, scored(replies)

    def endless(self, model=""):
        """A stream that has begun."""
        stream = self.rpc.start("Inference/Generate", ENDLESS | {"model": model})
        next(stream)
        return stream

    def metrics(self, name):
        """The labels and the value of each series of that name."""
        families = text_string_to_metric_families(self.web.get("/metrics").text)
        samples = [sample for family in families for sample in family.samples]
        return [(s.labels, s.value) for s in samples if s.name == f"anyshard_{name}"]

    def metric(self, name, **labels):
        [value] = [value for own, value in self.metrics(name) if labels.items() <= own.items()]
        return value


@contextlib.contextmanager
def fails(code, pattern):
    with pytest.raises(grpc.RpcError, match=pattern) as error:
        yield
    assert error.value.code().name == code
