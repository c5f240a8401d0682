"""The raw figures of a comparison, in a JSON file that is saved after every round."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

OURS = "Anyshard"
# What one run measured, such as {"decode": 75.2}.
Figures = dict[str, float]


@dataclass
class Case:
    """One piece of work, and what each contestant made of it."""

    # What was asked. Rounds are only added to a case for which this is unchanged.
    facts: dict[str, Any]
    rounds: list[dict[str, Figures]] = field(default_factory=list)

    def has(self, contestant: str) -> bool:
        return bool(self.rounds) and contestant in self.rounds[0]

    def values(self, contestant: str, figure: str) -> list[float]:
        return [each[contestant][figure] for each in self.rounds]


@dataclass
class Trial:
    """The outcome of trying a peer's settings on one case."""

    commit: str
    # The best flags for each figure. Empty if the peer ran with none.
    best: dict[str, list[str]]
    # By flags, the rates or else the complaint.
    tried: dict[str, Figures | str]


@dataclass
class Results:
    machine: dict[str, Any] = field(default_factory=dict)
    limits: dict[str, dict[str, Any]] = field(default_factory=dict)  # From before each case.
    trials: dict[str, dict[str, Trial]] = field(default_factory=dict)  # By case and peer.
    cases: dict[str, Case] = field(default_factory=dict)

    @classmethod
    def load(cls, path: Path) -> Self:
        if not path.exists():
            return cls()
        try:
            raw = json.loads(path.read_text())
            trials = {
                name: {peer: Trial(**trial) for peer, trial in by_peer.items()}
                for name, by_peer in raw["trials"].items()
            }
            cases = {name: Case(**case) for name, case in raw["cases"].items()}
            return cls(raw["machine"], raw["limits"], trials, cases)
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise SystemExit(f"{path} holds no results ({error!r}): delete it") from error

    def save(self, path: Path) -> None:
        unfinished = path.with_suffix(".part")
        unfinished.write_text(json.dumps(asdict(self), indent=1) + "\n")
        unfinished.replace(path)

    def measured(self, section: str) -> dict[str, Case]:
        """The section's cases that have a round. A case is named SECTION or SECTION/VARIANT."""
        return {
            name: case
            for name, case in self.cases.items()
            if name.partition("/")[0] == section and case.rounds
        }
