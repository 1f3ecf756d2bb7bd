"""The Hugging Face Hub, with its failures put in words."""

import contextlib
import functools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from titanlite.errors import UserError


def is_hub_name(name: str) -> bool:
    """True for owner/name, unless it looks more like a mistyped path."""
    return bool(re.fullmatch(r"\w[\w.-]*/[\w.-]+", name)) and not (
        Path(name).parent.exists() or name.lower().endswith((".json", ".model"))
    )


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
