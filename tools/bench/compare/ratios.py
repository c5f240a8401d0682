"""The statistics that the report quotes."""

import statistics
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

from tools.bench.compare.results import Case


@dataclass(frozen=True)
class Spread:
    """A median with the range around it."""

    median: float
    low: float
    high: float

    @classmethod
    def of(cls, values: Iterable[float]) -> Self:
        ordered = sorted(values)
        return cls(statistics.median(ordered), ordered[0], ordered[-1])

    def __format__(self, spec: str) -> str:
        return f"{self.median:{spec}} ({self.low:{spec}} to {self.high:{spec}})"


def median(case: Case, contestant: str, figure: str) -> float:
    return statistics.median(case.values(contestant, figure))


def ratio(case: Case, contestant: str, baseline: str, figure: str) -> Spread:
    """Divides within each round, so that the machine's drift between rounds cancels."""
    pairs = zip(case.values(contestant, figure), case.values(baseline, figure), strict=True)
    return Spread.of(above / below for above, below in pairs)


def fastest(case: Case, contestants: Iterable[str], figure: str) -> str | None:
    """The one with the highest median. Choosing anew in each round would add up their luck."""
    present = filter(case.has, contestants)
    return max(present, key=lambda name: median(case, name, figure), default=None)
