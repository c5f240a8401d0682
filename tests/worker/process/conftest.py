import contextlib

import pytest

from tests.support.processes import Process
from tests.worker.process.scripted_coordinator import ScriptedCoordinator


@pytest.fixture
def coordinator():
    with ScriptedCoordinator() as scripted:
        yield scripted


@pytest.fixture
def start(coordinator):
    """Starts `anyshard worker`, which ends with the test."""
    with contextlib.ExitStack() as stack:
        yield lambda *flags, **options: stack.enter_context(
            Process("worker", "--coordinator", coordinator.address, *flags, **options)
        )
