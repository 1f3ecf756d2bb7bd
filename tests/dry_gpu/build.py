"""Compiles the stand-in for CUDA, against the headers that come with PyTorch's wheels."""

import hashlib
import importlib.metadata
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from filelock import FileLock

NATIVE = Path(__file__).with_name("native")
LIBRARY = "libcuda.so.1"
OTHER_NAMES = ("libcuda.so", "libnvidia-ml.so.1")
CACHE = Path(tempfile.gettempdir(), f"titanlite-dry-gpu-{os.getuid()}")


class SetupError(Exception):
    """The dry GPU cannot run here. The message names the remedy."""


def _folder_of(package: str, header: str) -> Path:
    """The include folder in which `package` has `header`."""
    try:
        files = importlib.metadata.files(package) or []
    except importlib.metadata.PackageNotFoundError:
        files = []
    for file in files:
        if file.match(f"include/{header}"):
            return Path(str(file.locate())).parents[header.count("/")]
    raise SetupError(
        f"{sys.executable} has no {header} from the package {package}. The dry GPU needs "
        "PyTorch's CUDA 13 build. Unset PYTHON, and scripts/dry_gpu.sh installs one."
    )


def build() -> Path:
    """Return a folder with the library under the names that CUDA's callers look for."""
    # The runtime's headers include crt/, which only Triton's wheel carries.
    includes = [
        _folder_of("nvidia-cuda-runtime", "cuda_runtime_api.h"),
        _folder_of("triton", "crt/host_defines.h"),
    ]
    # The folder also holds Inductor's cache, whose content depends on compiling.py.
    inputs = [*sorted(NATIVE.iterdir()), includes[0] / "cuda.h", NATIVE.with_name("compiling.py")]
    folder = CACHE / hashlib.sha256(b"".join(map(Path.read_bytes, inputs))).hexdigest()[:16]
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / "lock"):
        if not (folder / LIBRARY).exists():
            _compile(includes, folder)
    return folder


def _compile(includes: list[Path], folder: Path) -> None:
    if shutil.which("g++") is None:
        raise SetupError("the dry GPU is compiled with g++, which is not there. Install it.")
    command: list[str | Path] = ["g++", "-O1", "-std=c++17", "-Wall", "-shared", "-fPIC"]
    command += [f"-isystem{path}" for path in includes]
    command += [f"-Wl,-soname,{LIBRARY}", "-o", folder / "new", *NATIVE.glob("*.cpp"), "-ldl"]
    if subprocess.run(command).returncode:
        raise SetupError("g++ could not compile the dry GPU. Its messages are above.")
    for name in OTHER_NAMES:
        (folder / name).unlink(missing_ok=True)
        (folder / name).symlink_to(LIBRARY)
    (folder / "new").rename(folder / LIBRARY)
