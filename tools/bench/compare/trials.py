"""Finds a peer's best settings for a case, in few runs."""

from collections.abc import Callable, Sequence

from tools.bench.compare.peers import Knob
from tools.bench.compare.programs import RunError, say
from tools.bench.compare.results import Figures, Trial

# A setting displaces the likelier one if it is so much faster, in the better of two runs each.
MARGIN = 1.03


def find_best(
    commit: str,
    knobs: Sequence[Knob],
    figures: Sequence[str],
    run: Callable[[list[str]], Figures],
) -> Trial:
    """Turns one knob at a time, separately for each figure. The figures share their runs."""
    runs: dict[str, list[Figures]] = {}
    failures: dict[str, str] = {}

    def rate(choice: list[str], figure: str, times: int) -> float:
        flags = " ".join(filter(None, choice))
        while flags not in failures and len(runs.get(flags, [])) < times:
            try:
                found = run(flags.split())
            except RunError as error:
                failures[flags] = str(error)
                say(f"  SKIPPING the settings {flags}: {error}")
            else:
                runs.setdefault(flags, []).append(found)
        return 0 if flags in failures else max(each[figure] for each in runs[flags])

    best = {}
    for figure in figures:
        chosen = [knob[0] for knob in knobs]
        for place, knob in enumerate(knobs):
            for setting in knob[1:]:
                other = [*chosen[:place], setting, *chosen[place + 1 :]]
                if all(rate(chosen, figure, n) * MARGIN < rate(other, figure, n) for n in (1, 2)):
                    chosen = other
        if rate(chosen, figure, 1) > 0:
            best[figure] = " ".join(chosen).split()
    tried: dict[str, Figures | str] = {
        flags: {figure: max(each[figure] for each in found) for figure in figures}
        for flags, found in runs.items()
    }
    return Trial(commit, best if len(best) == len(figures) else {}, tried | failures)
