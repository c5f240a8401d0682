"""Says where the time went in a file from `anyshard --profile`.

python -m tools.bench.timeline FILE [--operations]
"""

import argparse
import json
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

PHASES = ("prefill", "decode")
GROUPS = ("kernels", "collectives", "control")
BETWEEN_STEPS = "between steps"
OUTSIDE_OPERATIONS = "in steps, outside any operation"


@dataclass
class Phase:
    """A rank's prefill or decode steps. Times are in microseconds."""

    steps: int = 0
    tokens: int = 0
    # By group, operation and block.
    times: Counter[tuple[str, str, str]] = field(default_factory=Counter)

    def share(self, group: str) -> float:
        return sum(time for key, time in self.times.items() if key[0] == group) / self.times.total()


@dataclass
class Track:
    """One rank in one epoch."""

    name: str = ""
    last_stage: bool = False
    phases: dict[str, Phase] = field(default_factory=dict)


def read_events(path: Path) -> Iterator[dict[str, Any]]:
    """Goes a line at a time, and passes over a last one that a killed writer left unfinished."""
    with path.open(encoding="utf-8-sig", errors="replace") as lines:
        if '"anyshard_profile"' not in lines.readline(200):
            raise ValueError(f"{path} is not a file from anyshard --profile")
        for number, line in enumerate(lines, start=2):
            if not line.endswith(",\n"):
                return
            try:
                yield json.loads(line[:-2])
            except json.JSONDecodeError:
                raise ValueError(f"{path} is damaged in line {number}") from None


class _Tally:
    """Adds up a track's spans, which come in the order of their starts."""

    def __init__(self) -> None:
        self.track = Track()
        self._phase = Phase()
        self._step_end = 0
        self._block = ""
        self._block_end = 0
        self._writing = 0  # The profile, since the last step.

    def add(self, event: dict[str, Any]) -> None:
        if event["name"] == "process_name":
            self.track.name = event["args"]["name"]
        elif event["ph"] == "B":
            self.track.last_stage = event["args"]["stage"] + 1 == event["args"]["stages"]
        elif event["ph"] == "X":
            self._add_span(event["cat"], event["name"], event["ts"], event["dur"], event["args"])

    def _add_span(self, kind: str, name: str, start: int, time: int, args: dict[str, int]) -> None:
        if kind == "step":
            self._phase = self.track.phases.setdefault(name, Phase())
            self._phase.steps += 1
            self._phase.tokens += args["tokens"]
            self._phase.times["control", OUTSIDE_OPERATIONS, ""] += time
            # Otherwise the rank may have been waiting for a request.
            if args["continues"] and self._step_end:
                gap = start - self._step_end - self._writing
                self._phase.times["control", BETWEEN_STEPS, ""] += gap
            self._step_end = start + time
            self._writing = 0
        elif start >= self._step_end:
            self._writing += time if kind == "profile" else 0
        elif kind == "block":
            self._block, self._block_end = name, start + time
        else:
            self._phase.times["control", OUTSIDE_OPERATIONS, ""] -= time
            block = self._block if start < self._block_end else ""
            if kind in ("kernel", "collective"):
                self._phase.times[f"{kind}s", name, block] += time
            elif kind != "profile":
                self._phase.times["control", name, ""] += time


def read_tracks(path: Path) -> list[Track]:
    """In the order of epochs and ranks. The writing of the profile is left out of all times."""
    tallies: dict[int, _Tally] = {}
    for event in read_events(path):
        try:
            if event["pid"] not in tallies:
                tallies[event["pid"]] = _Tally()
            tallies[event["pid"]].add(event)
        except (KeyError, TypeError):
            raise ValueError(f"{path} has an event that is not Anyshard's: {event}") from None
    return [tallies[pid].track for pid in sorted(tallies)]


def control_share(path: Path) -> float:
    """The share of decoding, from 0 to 1, that is neither a kernel nor a collective.

    It is the largest among the ranks of the last stage. An earlier stage would not do: between
    its steps it also waits for the later ones to compute.
    """
    shares = [
        track.phases["decode"].share("control")
        for track in read_tracks(path)
        if track.last_stage and "decode" in track.phases
    ]
    if not shares:
        raise ValueError(f"{path} has no decode step of a last stage")
    return max(shares)


def describe(phase: Phase, by_block: bool) -> Iterator[str]:
    def row(label: str, time: int) -> str:
        return f"  {label:<42}{time / phase.times.total():7.1%}{time / phase.steps / 1000:10.3f} ms"

    for group in GROUPS:
        times: Counter[str] = Counter()
        for (its_group, name, block), time in phase.times.items():
            if its_group == group:
                times[f"{name} in {block}" if by_block and block else name] += time
        yield row(group, times.total())
        yield from (row(f"  {label}", time) for label, time in times.most_common())


def main() -> None:
    parser = argparse.ArgumentParser(description="Says where the time went in a profile.")
    parser.add_argument("file", type=Path, help="from anyshard --profile")
    parser.add_argument(
        "--operations", action="store_true", help="add up each operation over all kinds of block"
    )
    arguments = parser.parse_args()
    try:
        tracks = read_tracks(arguments.file)
    except (OSError, ValueError) as error:
        raise SystemExit(str(error)) from None
    if not any(track.phases for track in tracks):
        raise SystemExit(f"{arguments.file} has no steps")
    for track in tracks:
        for name in PHASES:
            if phase := track.phases.get(name):
                print(
                    f"{track.name}: {phase.steps} {name} steps of {phase.tokens} tokens in all,"
                    f" {phase.times.total() / phase.steps / 1000:.3f} ms each"
                )
                print(*describe(phase, not arguments.operations), sep="\n", end="\n\n")


if __name__ == "__main__":
    main()
