"""import-linter sees torch as one package, so the rule about one of its parts is checked here."""

import ast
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
