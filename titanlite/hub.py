"""Fetches from the Hugging Face Hub, with retries, and turns its failures into messages.

A question, such as which files a repository has, goes through `shared`, so that in a job only rank 0
asks it. Files are then fetched at the revision in the answer, by one process for each cache.
"""

import contextlib
import fnmatch
import functools
import hashlib
import logging
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from pathlib import Path
from typing import Any, NamedTuple

from titanlite.errors import UserError
from titanlite.files import write_atomically
from titanlite.hub_retries import retrying
from titanlite.locks import waiting_for

log = logging.getLogger(__name__)

DOWNLOADS_AT_ONCE = 8
Share = Callable[[str, Callable[[], Any]], Any]
_SHARE: ContextVar[Share | None] = ContextVar("share", default=None)


class Listing(NamedTuple):
    revision: str
    blobs: dict[str, str]
    """Each file's name, and the hash of its content."""
    configs: list[dict[str, Any]]
    """The subsets in a dataset's card."""


def is_hub_name(name: str) -> bool:
    """Return whether `name` has the form owner/name, and does not look like a mistyped path."""
    if not re.fullmatch(r"\w[\w.-]*/[\w.-]+", name):
        return False
    return not Path(name).parent.exists() and not name.lower().endswith((".json", ".model"))


@contextlib.contextmanager
def sharing(share: Share) -> Iterator[None]:
    """Within this, `share(question, ask)` answers for `shared`."""
    token = _SHARE.set(share)
    try:
        yield
    finally:
        _SHARE.reset(token)


def shared(question: str, ask: Callable[[], Any]) -> Any:
    """Return `ask()`, which JSON can hold. In a job, every rank gets what rank 0 got."""
    share = _SHARE.get()
    return share(question, ask) if share else ask()


def model_config(name: str) -> Path:
    advice = "download its config.json elsewhere and give that path."
    return download_model(name, ["config.json"], advice) / "config.json"


def download_model(
    name: str,
    patterns: Sequence[str],
    advice: str = "download it elsewhere and give its folder's path.",
) -> Path:
    """Fetch the top-level files of a model that match `patterns`, and return their folder."""
    question = f"the files of {name} ({', '.join(patterns)})"
    revision, files = shared(question, lambda: _model_files(name, patterns, advice))
    with _reaching(name, advice), ThreadPoolExecutor(DOWNLOADS_AT_ONCE) as pool:
        paths = list(pool.map(functools.partial(_download, name, "model", revision), files))
    # This entry of the cache is how any program finds the files when there is no network.
    folder = paths[0].parent
    head = folder.parents[1] / "refs" / "main"
    with contextlib.suppress(OSError):
        if not head.exists() or head.read_text() != revision:
            head.parent.mkdir(exist_ok=True)
            write_atomically(head, revision)
    return folder


def list_dataset(repo: str, revision: str | None, advice: str) -> Listing:
    from huggingface_hub import HfApi

    with _reaching(f"the dataset {repo}", advice):
        wanted: Any = ["sha", "cardData"]
        info = retrying(
            lambda: HfApi().dataset_info(repo, revision=revision, expand=wanted, timeout=30)
        )
        configs = (info.card_data and info.card_data.get("configs")) or []
        return Listing(str(info.sha), _tree(repo, "dataset", str(info.sha)), configs)


def download_of_dataset(repo: str, revision: str, file: str, advice: str) -> Path:
    with _reaching(f"{file} of the dataset {repo}", advice):
        return _download(repo, "dataset", revision, file)


def _model_files(name: str, patterns: Sequence[str], advice: str) -> tuple[str, list[str]]:
    """Return the revision and the files that match. If the Hub fails, the cache's will do."""
    from huggingface_hub import constants

    def matching(files: Iterable[str]) -> list[str]:
        return sorted(f for f in files if any(fnmatch.fnmatchcase(f, p) for p in patterns))

    try:
        with _reaching(name, advice):
            revision, blobs, _ = _list_model(name)
    except UserError as error:
        cached = _cached_model(name)
        if cached is None or not (files := matching(file.name for file in cached.iterdir())):
            raise
        with contextlib.suppress(OSError):  # Only a cache that another program filled has no list.
            if matching(_list_file(name, cached.name).read_text().splitlines()) != files:
                raise
        if not constants.HF_HUB_OFFLINE:
            log.warning("Using %s, for this reason: %s", cached, str(error).splitlines()[0])
        return cached.name, files
    with contextlib.suppress(OSError):
        _list_file(name, revision).parent.mkdir(parents=True, exist_ok=True)
        write_atomically(_list_file(name, revision), "\n".join(blobs))
    if not (files := matching(blobs)):
        raise UserError(
            f"{name} on the Hugging Face Hub has none of {', '.join(patterns)}. Check the name."
        )
    return revision, files


@functools.cache
def _list_model(name: str) -> Listing:
    """A process asks once, so a model's shape, tokenizer and weights are of one revision."""
    from huggingface_hub import HfApi, constants

    timeout = constants.HF_HUB_ETAG_TIMEOUT
    revision = str(retrying(lambda: HfApi().model_info(name, timeout=timeout)).sha)
    return Listing(revision, _tree(name, "model", revision), [])


def _cached_model(name: str) -> Path | None:
    from huggingface_hub import constants

    repo = Path(constants.HF_HUB_CACHE, _cache_name(name, "model"))
    try:
        folder = repo / "snapshots" / (repo / "refs" / "main").read_text().strip()
    except OSError:
        return None
    return folder if folder.is_dir() else None


def _list_file(name: str, revision: str) -> Path:
    """It lists all of a revision's files, so that a part of them is not taken for the whole."""
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE, ".locks", _cache_name(name, "model"), f"{revision}.txt")


def _cache_name(repo: str, kind: str) -> str:
    return f"{kind}s--{repo.replace('/', '--')}"


def _tree(repo: str, kind: str, revision: str) -> dict[str, str]:
    """List page by page, since the list in a repository's description is cut short."""
    from huggingface_hub.hf_api import HfApi, RepoFile

    def pages() -> dict[str, str]:
        tree = HfApi().list_repo_tree(
            repo, repo_type=kind, revision=revision, recursive=kind == "dataset"
        )
        return {entry.path: entry.blob_id for entry in tree if isinstance(entry, RepoFile)}

    return retrying(pages)


def _download(repo: str, kind: str, revision: str, file: str) -> Path:
    from huggingface_hub import constants, hf_hub_download, try_to_load_from_cache

    cached = try_to_load_from_cache(repo, file, revision=revision, repo_type=kind)
    if isinstance(cached, str):
        return Path(cached)
    # The library takes its own lock only after each process has asked about the file.
    name = hashlib.sha256(f"{revision}/{file}".encode()).hexdigest()[:32]
    locks = Path(constants.HF_HUB_CACHE, ".locks", _cache_name(repo, kind))
    locks.mkdir(parents=True, exist_ok=True)
    with waiting_for(locks / f"titanlite-{name}.lock"):
        return Path(
            retrying(lambda: hf_hub_download(repo, file, repo_type=kind, revision=revision))
        )


@contextlib.contextmanager
def _reaching(name: str, offline_advice: str) -> Iterator[None]:
    from huggingface_hub import errors

    try:
        yield
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise UserError(
            f"{name} is not a local path, and the Hugging Face Hub does not show it to you. Check the "
            f"name; if it is gated, accept its terms and run `hf auth login`. Or {offline_advice}"
        ) from None
    except Exception as error:  # Which library's errors these are depends on the client's version.
        reason = (str(error).splitlines() or [type(error).__name__])[0][:200]
        raise UserError(
            f"cannot fetch {name} from the Hugging Face Hub: {reason}\nTry again later. With no "
            f"network, {offline_advice}"
        ) from None
