"""import-linter sees torch as one package, so the rules about its parts are checked here."""

import ast
import re
from pathlib import Path

import titanlite


def imported(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Attribute):
            yield ast.unparse(node)


def test_single_device_maths_never_uses_torch_distributed():
    root = Path(titanlite.__file__).parent
    files = [file for part in ("ops", "nn", "models") for file in (root / part).rglob("*.py")]
    assert files
    uses = [(file.name, name) for file in files for name in imported(file)]
    assert [use for use in uses if use[1].startswith("torch.distributed")] == []


def test_one_file_has_all_of_pytorchs_private_names():
    root = Path(titanlite.__file__).parent
    private = re.compile(r"(torch|dist|aten|F|nn)(\.\w+)*\._[a-zA-Z]")
    users = {f.name for f in root.rglob("*.py") if any(map(private.match, imported(f)))}
    assert users == {"torch_private.py"}
