import pytest

from tests.e2e.security.certificates import Authority


@pytest.fixture(scope="session")
def ours(tmp_path_factory):
    return Authority(tmp_path_factory.mktemp("ours"))


@pytest.fixture(scope="session")
def theirs(tmp_path_factory):
    """An authority with the same names and other keys."""
    return Authority(tmp_path_factory.mktemp("theirs"))


@pytest.fixture(scope="session")
def dummy(tiny_model):
    """The arguments for a model that loads at once."""
    return [tiny_model, "--load-format", "dummy", "--threads", 1, "--max-model-len", 8192]
