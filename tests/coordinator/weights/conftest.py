import shutil

import pytest


@pytest.fixture(scope="session")
def originals(tmp_path_factory):
    """Checkpoints v0 to v2 of one shape, and adapters a to d for them. Do not edit them."""
    from tests.coordinator.weights.running import RECIPE
    from tests.e2e.checkpoints import write_checkpoint
    from tests.worker.adapters.adapters import ATTENTION, MLP, write_adapter

    folder = tmp_path_factory.mktemp("originals")
    for seed in range(3):
        write_checkpoint(RECIPE, folder / f"v{seed}", seed)
    for seed, name in enumerate("abcd"):
        write_adapter(folder / "v0", folder / name, seed, target_modules=ATTENTION + MLP)
    return folder


@pytest.fixture
def root(originals, tmp_path):
    """A copy of them."""
    return shutil.copytree(originals, tmp_path / "root")
