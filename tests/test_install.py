"""The package as pip installs it, run from outside the checkout."""

import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import numpy as np
import pytest

from tests.support.jobs import metrics
from titanlite import load_config

ROOT = Path(__file__).parents[1]


def call(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def package_files(parent):
    files = (parent / "titanlite").rglob("*")
    return {f.relative_to(parent) for f in files if f.is_file() and "__pycache__" not in f.parts}


@pytest.fixture
def source(tmp_path):
    """A copy, so that building leaves nothing in the checkout."""
    copy = tmp_path / "source"
    ignore = shutil.ignore_patterns("__pycache__")
    shutil.copytree(ROOT / "titanlite", copy / "titanlite", ignore=ignore)
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, copy)
    return copy


def install_and_train(requirement, scratch, *words):
    site, work = scratch / "site", scratch / "work"
    work.mkdir()
    offline = ["--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir"]
    call(sys.executable, "-m", "pip", "install", *offline, "--target", site, requirement)
    # An editable install in this interpreter would supply any module that was left out.
    assert package_files(site) == package_files(ROOT)
    options = {"cwd": work, "env": os.environ | {"PYTHONPATH": str(site)}}
    found = call(sys.executable, "-c", "import titanlite; print(titanlite.__file__)", **options)
    assert Path(found.strip()).is_relative_to(site)
    call(site / "bin" / "titanlite", "train", *words, **options)
    return [line["loss"] for line in metrics(work / "outputs") if "loss" in line]


def unigram_entropy():
    text = b"".join(f.read_bytes() for f in Path(sysconfig.get_path("stdlib")).glob("*.py"))
    shares = np.unique(np.frombuffer(text, np.uint8), return_counts=True)[1] / len(text)
    return -(shares * np.log(shares)).sum()


@pytest.mark.slow
def test_default_job_from_a_wheel_ends_well_below_the_unigram_entropy(source, tmp_path):
    call(sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path / "dist", source)
    (wheel,) = (tmp_path / "dist").glob("*.whl")
    losses = install_and_train(wheel, tmp_path)
    final, entropy = np.mean(losses[-20:]), unigram_entropy()
    print(f"final loss {final:.3f}, unigram entropy {entropy:.3f} nats a byte")
    assert len(losses) == load_config().training.steps
    assert final < 0.7 * entropy


@pytest.mark.slow
def test_default_job_runs_from_a_git_url(source, tmp_path):
    who = ["-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=0"]
    for words in (["init"], ["add", "."], [*who, "commit", "-m", "Add the package"]):
        call("git", *words, cwd=source)
    losses = install_and_train(f"git+{source.as_uri()}", tmp_path, "--training.steps=2")
    assert len(losses) == 2
    assert np.isfinite(losses).all()
