import gc
import os
import signal
import tempfile
from pathlib import Path

import pytest
import torch
from hypothesis import settings

pytest.register_assert_rewrite("tests.support")
settings.register_profile("quick", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("quick")
gc.set_threshold(50_000)  # Imports and tracing make millions of objects that are no garbage.

# Tests leave nothing in the user's cache of tokenized text, but do keep downloaded models.
os.environ.setdefault(
    "HF_HOME", str(Path(os.environ.get("XDG_CACHE_HOME", "~/.cache"), "huggingface").expanduser())
)
cache = tempfile.TemporaryDirectory()
os.environ["XDG_CACHE_HOME"] = cache.name
os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"

# Under nohup, the jobs that tests start would inherit an ignored SIGHUP.
signal.signal(signal.SIGHUP, signal.SIG_DFL)


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs an NVIDIA GPU, or scripts/dry_gpu.sh --values")
    is_counting = "DRY_GPU_CARD" in os.environ and "DRY_GPU_VALUES" not in os.environ
    if item.get_closest_marker("dry_gpu") and not is_counting:
        pytest.skip("needs scripts/dry_gpu.sh")


def pytest_addoption(parser):
    help = "compile every Triton kernel for every card at every real shape"
    parser.addoption("--every-build", action="store_true", help=help)
