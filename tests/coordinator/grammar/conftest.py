import pytest

from tests.coordinator.grammar.babbler import babbling, write_babbler


@pytest.fixture(scope="module")
def babbler_files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("babbler")
    return folder, write_babbler(folder)


@pytest.fixture(scope="module")
def babbler(babbler_files):
    with babbling(*babbler_files) as model:
        yield model
