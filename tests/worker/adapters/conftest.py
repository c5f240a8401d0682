import functools

import pytest


@pytest.fixture(scope="session")
def base(tmp_path_factory):
    """Gives the checkpoint of a name in BASES. Do not edit it."""
    from tests.e2e.checkpoints import write_checkpoint
    from tests.worker.adapters.adapters import BASES

    return functools.cache(
        lambda name: write_checkpoint(BASES[name], tmp_path_factory.mktemp(name))
    )


@pytest.fixture(scope="session")
def adapted(base, tmp_path_factory):
    """Gives that checkpoint with an adapter on everything in TARGETS. Do not edit either."""
    from tests.worker.adapters.adapters import TARGETS, Adapted, write_adapter

    @functools.cache
    def make(name):
        folder = tmp_path_factory.mktemp(f"{name}-adapter")
        return Adapted(base(name), write_adapter(base(name), folder, **TARGETS[name]))

    return make
