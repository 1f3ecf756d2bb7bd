import shutil

import pytest

from tests.support.saves import saving, succeed


@pytest.fixture(scope="package")
def unbroken(tmp_path_factory):
    """Eight steps."""
    folder = tmp_path_factory.mktemp("unbroken") / "run"
    succeed(saving(folder, steps=8))
    return folder


@pytest.fixture(scope="package")
def _half(tmp_path_factory):
    folder = tmp_path_factory.mktemp("half") / "run"
    succeed(saving(folder))
    return folder


@pytest.fixture
def half(_half, tmp_path):
    """The first four of those steps, in a folder of this test's own."""
    return shutil.copytree(_half, tmp_path / "run")
