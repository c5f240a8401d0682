"""Streams that run while something goes wrong, and the answers that they must give."""

import collections
import threading
from dataclasses import dataclass

from tests.support.processes import PATIENCE_S, Server, eventually
from tests.support.rpc import Rpc, as_dict


class Stream:
    """One request, which is read in the background."""

    def __init__(self, rpc, request):
        self.responses = []
        self._choices = request.get("n", 1)
        self._length = self._choices * request["max_tokens"]
        self._error = None
        self._call = rpc.start("Inference/Generate", request, timeout=3 * PATIENCE_S)
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def _read(self):
        try:
            for response in self._call:
                self.responses.append(response)
        except Exception as error:
            self._error = error

    @property
    def tokens(self):
        """How many have arrived."""
        if self._error:
            raise self._error
        return sum(len(response.token_ids) for response in self.responses)

    @property
    def unfinished(self):
        """More is to come than can be on its way already."""
        return self._length - self.tokens > 6 * self._choices

    @property
    def ended(self):
        return not self._reader.is_alive()

    def wait(self):
        """Returns the error that it ends with, if any."""
        self._reader.join()
        return self._error

    def transcript(self):
        """Waits for the end, and raises its error."""
        if error := self.wait():
            raise error
        return self.received()

    def received(self):
        """Each choice's tokens so far, and its scores down to their bits."""
        choices = collections.defaultdict(lambda: collections.defaultdict(list))
        for response in self.responses:
            choice = choices[response.index]
            choice["tokens"] += response.token_ids
            for field in ["logprobs", "prompt_logprobs"]:
                choice[field] += [score.SerializeToString() for score in getattr(response, field)]
            if response.finish_reason:
                usage = as_dict(response.usage) | {"cached_tokens": "any"}
                choice["ends"].append((response.finish_reason, usage))
        return choices


@dataclass(frozen=True)
class Work:
    """Requests, and their transcripts from one undisturbed rank."""

    requests: list
    expected: list

    def start(self, rpc):
        return [Stream(rpc, request) for request in self.requests]

    def check(self, streams):
        for stream, expected in zip(streams, self.expected, strict=True):
            assert stream.transcript() == expected


def undisturbed(model, *request_lists):
    """A Work for each list."""
    works = []
    with (
        Server(model.folder, *model.flags, "--tp", 1, "--worker-timeout", PATIENCE_S) as server,
        Rpc(server.ready().grpc_address) as rpc,
    ):
        for requests in request_lists:
            works.append(Work(requests, [Stream(rpc, one).transcript() for one in requests]))
            for request, transcript in zip(requests, works[-1].expected, strict=True):
                assert len(transcript) == request.get("n", 1)
                for choice in transcript.values():
                    assert len(choice["tokens"]) == len(choice["logprobs"]) == request["max_tokens"]
                    assert len(set(choice["logprobs"])) == request["max_tokens"]
    return works


class Traffic:
    """Repeats each request of a Work within its `with` block, and checks every answer."""

    def __init__(self, rpc, work):
        self.answers = [0] * len(work.requests)
        self._rpc = rpc
        self._work = work
        self._stopping = False
        self._errors = []
        self._clients = [
            threading.Thread(target=self._repeat, args=(index,), daemon=True)
            for index in range(len(work.requests))
        ]

    def _ask(self, index):
        """Returns whether the request was answered."""
        stream = Stream(self._rpc, self._work.requests[index])
        assert stream.transcript() == self._work.expected[index]
        return True

    def _repeat(self, index):
        try:
            while True:
                self.answers[index] += self._ask(index)
                if self._stopping:
                    return
        except Exception as error:
            self._errors.append(error)

    def check(self):
        if self._errors:
            raise self._errors[0]

    def await_answers(self, unless=lambda: False):
        """Returns once every client has had another, or `unless` is true."""
        before = list(self.answers)

        def probe():
            self.check()
            pairs = zip(self.answers, before, strict=True)
            return all(now > then for now, then in pairs) or unless()

        eventually(probe, "every client to get an answer")

    def __enter__(self):
        for client in self._clients:
            client.start()
        return self

    def __exit__(self, failure, *_):
        self._stopping = True
        if failure is None:
            for client in self._clients:
                client.join()
            self.check()
