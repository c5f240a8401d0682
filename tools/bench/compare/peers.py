"""How llama.cpp and ik_llama.cpp are run, and which of their settings are worth a trial."""

import functools
import json
import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from tools.bench.compare.programs import RunError, output_of, say
from tools.bench.compare.results import Figures
from tools.bench.compare.work import Work

# The ways to set one thing, as flags. The likeliest to be fastest comes first.
Knob = tuple[str, ...]
SMALL_UBATCH = 128
# llama.cpp logs from a thread, and sometimes exits before that has written the result.
LOST_ROWS = 3
# Anyshard asks for huge pages. This has glibc ask for the peers, for all that they do not map.
HUGE_PAGES = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}


def parse_batched_bench(output: str, work: Work) -> Figures:
    """Reads the row of llama-batched-bench's table that is about `work`."""
    for line in output.splitlines():
        cells = re.findall(r"\|\s*([^|\s]+)\s*(?=\|)", line)
        if cells[:3] == [str(work.prompt), str(work.decode), str(work.streams)]:
            figures = {"prefill": float(cells[5])}
            return figures | ({"decode": float(cells[7])} if work.decode else {})
    raise RunError(f"llama-batched-bench printed no row for {work}:\n{output[-500:]}")


@dataclass(frozen=True)
class Peer(ABC):
    name: ClassVar[str]
    folder: Path

    @abstractmethod
    def knobs(self, work: Work) -> list[Knob]: ...

    def call(self, program: str, model: Path, *flags: object) -> str:
        # They may leave logs where they run.
        return output_of(
            self.folder / program, "-m", model, *flags, cwd=model.parent, env=HUGE_PAGES
        )

    def commit(self, model: Path) -> str:
        output = self.call("llama-bench", model, "-p", 1, "-n", 0, "-r", 1, "-t", 1, "-o", "json")
        found = re.search(r'"build_commit": "(.*?)"', output)
        if not found:
            raise RunError(f"{self.folder / 'llama-bench'} names no commit:\n{output[-500:]}")
        return found[1]

    def rates(self, model: Path, work: Work, threads: int, flags: Sequence[str]) -> Figures:
        """Like `anyshard bench`, it warms up with 16 tokens and has both figures from one pass."""
        context = -(-(work.prompt + work.decode) // 256) * 256 * work.streams
        sizes = ["-npp", work.prompt, "-ntg", work.decode, "-npl", work.streams, "-c", context]
        common = ["-t", threads, "-tb", threads, "-ctk", "f16", "-ctv", "f16"]
        run = functools.partial(self.call, "llama-batched-bench", model, *sizes, *common, *flags)
        for _ in range(LOST_ROWS):
            output = run()
            try:
                return parse_batched_bench(output, work)
            except RunError:
                say(f"  {self.name} ended without printing its row: running it again")
        return parse_batched_bench(run(), work)


def ubatch_knob(work: Work) -> list[Knob]:
    return [("", f"-ub {SMALL_UBATCH}")] if work.prompt > SMALL_UBATCH else []


class LlamaCpp(Peer):
    name = "llama.cpp"

    def knobs(self, work: Work) -> list[Knob]:
        knobs: list[Knob] = [("-lm none", ""), ("-fa on", "-fa off"), *ubatch_knob(work)]
        if work.weights != "BF16":
            knobs.append(("", "--no-repack"))
        if work.streams > 1:
            knobs.append(("", "-kvu"))
        return knobs


class IkLlamaCpp(Peer):
    name = "ik_llama.cpp"

    def knobs(self, work: Work) -> list[Knob]:
        if work.has_experts:
            switches = {"-fa": "10", "-rtr": "10", "-fmoe": "10", "-muge": "01", "-mqkv": "01"}
            return [tuple(f"{flag} {each}" for each in order) for flag, order in switches.items()]
        return [("-fa on", "-fa off"), ("-rtr", "--no-mmap"), ("", "-mqkv"), *ubatch_knob(work)]

    def rates(self, model: Path, work: Work, threads: int, flags: Sequence[str]) -> Figures:
        if not work.has_experts:
            return super().rates(model, work, threads, flags)
        # Its llama-batched-bench repeats one token, which would always go to the same experts.
        sizes = ["-p", work.prompt, "-n", 0, "-r", 1]
        if work.decode:
            sizes += ["-gp", f"{work.prompt},{work.decode}"]
        common = ["-t", threads, "-ctk", "f16", "-ctv", "f16", "-o", "json"]
        output = self.call("llama-bench", model, *sizes, *common, *flags)
        figures = {}
        for text in re.findall(r"(?ms)^  \{$.*?^  \}", output):
            run = json.loads(text)
            tokens = run["n_gen"] or run["n_prompt"]
            figures["decode" if run["n_gen"] else "prefill"] = tokens * 1e9 / run["avg_ns"]
        if len(figures) != 1 + bool(work.decode):
            raise RunError(f"llama-bench printed no figures for {work}:\n{output[-500:]}")
        return figures


PEER_NAMES = [LlamaCpp.name, IkLlamaCpp.name]
