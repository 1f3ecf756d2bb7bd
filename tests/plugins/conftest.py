import pytest

from tests.support.plugins import forgetting_plugins
from tests.support.ranks import stop_all


@pytest.fixture(autouse=True)
def forget_plugins():
    with forgetting_plugins():
        yield


@pytest.fixture(autouse=True, scope="module")
def fresh_ranks_afterwards():
    yield
    stop_all()
