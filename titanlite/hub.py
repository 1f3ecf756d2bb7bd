"""Fetches from the Hugging Face Hub, and turns its failures into messages for the user."""

import contextlib
import functools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from titanlite.errors import UserError


def is_hub_name(name: str) -> bool:
    """Return whether `name` has the form owner/name, and does not look like a mistyped path."""
    if not re.fullmatch(r"\w[\w.-]*/[\w.-]+", name):
        return False
    return not Path(name).parent.exists() and not name.lower().endswith((".json", ".model"))


@contextlib.contextmanager
def reaching(name: str, offline_advice: str) -> Iterator[None]:
    from huggingface_hub import errors

    try:
        yield
    except UserError:
        raise
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise UserError(
            f"{name} is not a local path, and the Hugging Face Hub does not show it to you. Check the "
            f"name; if it is gated, accept its terms and run `hf auth login`. Or {offline_advice}"
        ) from None
    except Exception as error:  # Which library's errors these are depends on the client's version.
        reason = (str(error).splitlines() or [type(error).__name__])[0][:200]
        raise UserError(
            f"cannot fetch {name} from the Hugging Face Hub: {reason}\nWith no network, "
            f"{offline_advice}"
        ) from None


@functools.cache
def model_config(name: str) -> Path:
    from huggingface_hub import hf_hub_download

    with reaching(name, "download its config.json elsewhere and give that path."):
        return Path(hf_hub_download(name, "config.json"))


def download_model(name: str, patterns: Sequence[str]) -> Path:
    """Fetch the top-level files of a model that match `patterns`, and return their folder."""
    from huggingface_hub import snapshot_download

    with reaching(name, "download it elsewhere and give its folder's path."):
        return Path(snapshot_download(name, allow_patterns=list(patterns), ignore_patterns=["*/*"]))
