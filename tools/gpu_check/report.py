"""What a run leaves: lines on the console, report.txt and logs.tar.gz."""

import io
import tarfile
import textwrap
import threading
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

from tools.gpu_check.checks import Result, Verdict

# A remote shell may keep only the end of an output, and bring back only small files.
CONSOLE_CHARACTERS = 9000
LOG_BYTES = 14 << 20


def table(rows: Iterable[Sequence[object]]) -> str:
    """The first column is flush left, and the others right."""
    cells = [[str(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join(
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]).rstrip()
        for row in cells
    )


class Report:
    def __init__(self, folder: Path, logs: Path, heading: str) -> None:
        self.folder = folder
        self._logs = logs
        self._heading = heading
        self._results: list[Result] = []
        self._lock = threading.Lock()

    @property
    def failures(self) -> list[Result]:
        return [result for result in self._results if result.verdict == Verdict.FAILED]

    def record(self, result: Result) -> None:
        """Keeps report.txt and the logs of failures current, in case the run is killed."""
        with self._lock:
            self._results.append(result)
            print(self._line(result), flush=True)
            (self.folder / "report.txt").write_text(self._text())
            if result.verdict == Verdict.FAILED:
                self.archive_logs()

    def archive_logs(self) -> None:
        """The longest logs lose their middles, as far as is needed."""
        sizes = {log: log.stat().st_size for log in sorted(self._logs.iterdir())}
        most = LOG_BYTES
        while sum(min(size, most) for size in sizes.values()) > LOG_BYTES:
            most //= 2
        with tarfile.open(self.folder / "logs.tar.gz", "w:gz", compresslevel=1) as archive:
            for log in sizes:
                data = log.read_bytes()
                if len(data) > most:
                    data = data[: most // 2] + b"\n[...]\n" + data[-most // 2 :]
                entry = archive.gettarinfo(log, f"logs/{log.name}")
                entry.size = len(data)
                archive.addfile(entry, io.BytesIO(data))

    def summary(self, characters: int | None = CONSOLE_CHARACTERS) -> str:
        """A row for each stage, and the reason for each failure."""
        rows: list[Sequence[object]] = [["stage", *(kind.lower() for kind in Verdict), "seconds"]]
        for stage in dict.fromkeys(result.stage for result in self._results):
            results = [result for result in self._results if result.stage == stage]
            counts = Counter(result.verdict for result in results)
            end = max(result.began + result.seconds for result in results)
            seconds = end - min(result.began for result in results)
            rows.append([stage, *(counts[kind] for kind in Verdict), f"{seconds:.0f}"])
        # One fault often fails many checks in the same words.
        names: dict[tuple[str, str], list[str]] = {}
        for result in self.failures:
            names.setdefault((result.stage, result.reason), []).append(result.name)
        lines = []
        for (stage, reason), (first, *others) in names.items():
            more = f" and {len(others)} more" if others else ""
            line = f"FAILED {stage}: {first}{more}: {reason}"
            room = max(characters // len(names), 40) if characters else len(line)
            lines.append(line if len(line) <= room else f"{line[: room - 3]}...")
        return "\n".join([table(rows), "", *(lines or ["Nothing failed."])])

    @staticmethod
    def _line(result: Result) -> str:
        return f"{result.verdict:<10} {result.seconds:5.0f} s  {result.stage}: {result.name}"

    def _text(self) -> str:
        parts = [self._heading, "", self.summary(None), ""]
        for result in sorted(self._results, key=lambda result: result.began):
            parts.append(self._line(result))
            details = [result.reason] if result.reason else []
            parts += [textwrap.indent(text, "    ") for text in details + result.figures]
        return "\n".join(parts) + "\n"
