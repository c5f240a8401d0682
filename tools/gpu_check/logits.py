"""The standards to which a checkpoint's logits are held."""

import json
from pathlib import Path

import numpy as np
import numpy.typing as npt
import safetensors.numpy

from tools.gpu_check.bundle import SMALL_CACHE
from tools.gpu_check.checks import Failure, Job, require

Logits = npt.NDArray[np.float32]

FLOAT32_BOUND = 1e-3
# Of the error that transformers has in BF16. Anyshard rounds at fewer places.
NARROW_BOUND = 1.5
# Whatever that error is. In BF16, an indexer with random weights chooses quite other positions.
WORST_NARROW_ERROR = 0.1


def worst_error(actual: Logits, expected: Logits) -> float:
    """Over all tokens, each against its own largest logit."""
    return float((np.abs(actual - expected).max(axis=1) / np.abs(expected).max(axis=1)).max())


def typical_error(actual: Logits, expected: Logits) -> float:
    """The median over tokens, since a rounding can change the experts of a few."""
    sizes = np.linalg.norm(expected, axis=1)
    return float(np.median(np.linalg.norm(actual - expected, axis=1) / sizes))


def require_same_bits(what: str, actual: Logits, expected: Logits) -> None:
    unequal = actual.view(np.uint32) != expected[: len(actual)].view(np.uint32)
    if unequal.any():
        raise Failure(f"{what} changes bits, from token {unequal.any(axis=1).argmax()} on")


class Subject:
    """A case that tools/gpu_check/references.py has written."""

    def __init__(self, folder: Path, job: Job) -> None:
        if (folder / "error.txt").exists():
            raise Failure(f"transformers failed: {(folder / 'error.txt').read_text()}")
        self._job = job
        self._case = json.loads((folder / "case.json").read_text())
        self._expected: Logits = np.load(folder / "expected.npy")

    def _logits(
        self, flags: list[str], widths: str = "1", step: int = 512, count: int | None = None
    ) -> Logits:
        """`count` tokens, or all, go `step` at a time. One at a time, graphs must be replayed."""
        job, case = self._job, self._case
        tokens, file = case["tokens"][:count], job.scratch / "logits.safetensors"
        layout = [] if "cpu" in flags else job.bundle.layout(widths)
        log = job.anyshard(
            *["logits", case["model"], "--out", file, "--token-ids", ",".join(map(str, tokens))],
            *["--max-num-batched-tokens", step, "--max-model-len", 512, "--log-level", "debug"],
            *[*SMALL_CACHE, *case["flags"], *layout, *flags],
        )
        for rank in range(sum(map(int, widths.split(","))) if step == 1 else 0):
            require(f"rank {rank} replays CUDA graphs" in log, f"rank {rank} replayed no graph")
        logits: Logits = safetensors.numpy.load_file(file)["logits"]
        file.unlink()
        require(logits.shape == (len(tokens), self._expected.shape[1]), "the shape is wrong")
        require(np.isfinite(logits).all(), f"{' '.join(flags)} gives logits that are not finite")
        return logits

    def _require_near(self, what: str, actual: Logits) -> None:
        error = typical_error(actual, self._expected[: len(actual)])
        require(error < WORST_NARROW_ERROR, f"{what} has a median error of {error:.2g}")
        if self._case["yardstick"] is None:
            self._job.note(f"{what}: median error {error:.2g}")
            return
        ratio = error / self._case["yardstick"]
        self._job.note(f"{what}: median error {error:.2g}, or {ratio:.2f} of transformers' in BF16")
        require(ratio < NARROW_BOUND, f"{what} has {ratio:.1f} times transformers' error in BF16")

    def check_on_one_rank(self) -> None:
        float32, exact = ["--dtype", "float32"], ["--numerics", "exact"]
        source = "transformers"
        if "--quantization" in self._case["flags"] or self._case["yardstick"] is None:
            # transformers would not round the weights alike, or lacks the family.
            self._expected, source = self._logits([*float32, "--device", "cpu"]), "the CPU"
        for what, numerics in [("float32", exact), ("float32, fast", [])]:
            error = worst_error(self._logits(float32 + numerics), self._expected)
            self._job.note(f"{what}: worst error {error:.2g} against {source}")
            require(error < FLOAT32_BOUND, f"{what} differs from {source} by {error:.2g}")

        whole = self._logits(exact)
        self._require_near("exact", whole)
        require_same_bits("decoding in exact mode", self._logits(exact, step=1), whole)
        # Quantized weights go to cuBLAS, to MultiplyMany and to MultiplyFew.
        for step in self._job.bundle.sized([512, 50, 1], [512, 1]):
            self._require_near(f"fast, {step} at a time", self._logits([], step=step))

    def check_on_three_ranks(self) -> None:
        exact, count = ["--numerics", "exact"], self._job.bundle.sized(24, 4)
        alone = self._logits(exact)
        require_same_bits("--tp 3", self._logits(exact, "3"), alone)
        require_same_bits("decoding on --tp 2,1", self._logits(exact, "2,1", 1, count), alone)
        self._require_near("fast, --tp 3", self._logits([], "3"))
