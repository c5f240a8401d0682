"""Several sets of weights for the tiny model, and two folders that a trainer saves them to."""

import shutil

from tests.e2e.faults.model import Model, write_model
from tests.e2e.faults.traffic import undisturbed

COUNT = 3


class Checkpoints:
    """Sets of weights go by their index. `model` is in one of the folders, with the first."""

    def __init__(self, root):
        self._originals = [write_model(root / f"original-{seed}", seed) for seed in range(COUNT)]
        self.root = root / "run"
        self.served, self.other = self.root / "a", self.root / "b"
        self.served_weights = 0
        self.save(0, self.served)
        self.model = Model(self.served, self._originals[0].adapter)

    def undisturbed(self, *request_lists):
        """For each list, a Work for each set of weights."""
        models = [Model(original.folder, self.model.adapter) for original in self._originals]
        works = list(zip(*(undisturbed(model, *request_lists) for model in models), strict=True))
        for versions in works:
            for answers in zip(*(work.expected for work in versions), strict=True):
                assert all(answers.count(answer) == 1 for answer in answers)
        return works

    @property
    def next_weights(self):
        return (self.served_weights + 1) % COUNT

    def save(self, weights, folder):
        """Writes into the files that are there, as a trainer does."""
        shutil.copytree(self._originals[weights].folder, folder, dirs_exist_ok=True)

    def on_update(self, weights, folder):
        if folder != self.served:
            self.served, self.other = folder, self.served
        self.served_weights = weights
