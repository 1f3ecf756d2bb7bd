"""Plug-ins for one test: a registration would otherwise last for the whole process."""

import contextlib
import sys
from pathlib import Path
from unittest import mock

from titanlite import plugins
from titanlite.models import FAMILIES

ROOT = Path(__file__).parents[2]
MODEL_PARTS = f"--plugin={ROOT}/tests/plugins/files/model_parts.py"
MISTAKES = f"--plugin={ROOT}/tests/plugins/files/mistakes.py"
TRAINING_PARTS = f"--plugin={ROOT}/tests/plugins/files/training_parts.py"


def example(name):
    return f"--plugin={ROOT}/examples/{name}.py"


@contextlib.contextmanager
def forgetting_plugins():
    """Undo all that is registered inside, as if that had been another process."""
    tables = [FAMILIES, plugins.SECTION_OF_PART, plugins._imported, plugins._registered]
    tables += [each for each in vars(plugins).values() if isinstance(each, plugins.Registry)]
    with contextlib.ExitStack() as stack:
        for table in tables:
            stack.enter_context(mock.patch.dict(table))
        stack.enter_context(mock.patch.object(sys, "path", list(sys.path)))
        before = set(plugins._imported)
        try:
            yield
        finally:
            new = plugins._imported.keys() - before
            for name, module in list(sys.modules.items()):
                if name in new or getattr(module, "__dict__", {}).get("__file__") in new:
                    del sys.modules[name]
