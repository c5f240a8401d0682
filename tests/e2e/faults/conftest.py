import pytest

from tests.e2e.faults.model import requests, write_model
from tests.e2e.faults.traffic import undisturbed


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("faults"))


@pytest.fixture(scope="session")
def works(model):
    return undisturbed(model, requests(5, 48), requests(150, 3), requests(2, 4))


@pytest.fixture
def work(works):
    """Short prompts with long answers."""
    return works[0]


@pytest.fixture
def long_prompts(works):
    return works[1]


@pytest.fixture
def brief(works):
    return works[2]
