"""A Hugging Face dataset as a list of files, pinned to one revision and fetched one by one."""

import fnmatch
import hashlib
import json
import logging
import re
from pathlib import Path
from typing import Any

from titanlite import hub
from titanlite.config.load import read_json
from titanlite.data.formats import named_format
from titanlite.data.inputs import ABOUT_A_CORPUS, TABLE_FORMATS, TEXT_FORMATS
from titanlite.errors import UserError
from titanlite.files import write_atomically

log = logging.getLogger(__name__)

ADVICE = "download its files elsewhere and set dataset_path to their folder."
SPLIT_WORDS = {
    "train": "train|training",
    "validation": "validation|valid|val|dev",
    "test": "test|eval",
}


class HubDataset:
    def __init__(self, name: str, default_split: str, cache: Path) -> None:
        """Pin the dataset's revision and files in `cache`. `name` is owner/name[:subset[:split]]."""
        self.repo, _, rest = name.partition(":")
        subset, _, rest = rest.partition(":")
        split = rest.partition(":")[0] or default_split
        digest = hashlib.sha256(f"{self.repo}:{subset}:{split}".encode()).hexdigest()[:24]
        pin = cache / f"hub-{digest}.json"
        question = f"the dataset {self.repo}:{subset}:{split}"
        pinned = hub.shared(question, lambda: self._pinned(pin, subset, split))
        self.revision: str = pinned["revision"]
        self.files: dict[str, str] = pinned["files"]
        if not pin.exists():  # This node has a cache of its own, and may hold rank 0 next time.
            write_atomically(pin, json.dumps(pinned))

    def download(self, file: str) -> Path:
        return hub.download_of_dataset(self.repo, self.revision, file, ADVICE)

    def _pinned(self, pin: Path, subset: str, split: str) -> dict[str, Any]:
        def listed(revision: str | None) -> dict[str, Any]:
            found = hub.list_dataset(self.repo, revision, ADVICE)
            names = _select(self.repo, sorted(found.blobs), found.configs, subset, split)
            files = {name: found.blobs[name] for name in names}
            return {"revision": found.revision, "files": files, "listed": len(files)}

        if not pin.exists():
            write_atomically(pin, json.dumps(listed(None)))
        pinned = read_json(pin)
        # The first release pinned a list that the Hub may have cut short. Its runs need that list.
        if "listed" not in pinned:
            try:
                pinned["listed"] = listed(pinned["revision"])["listed"]
                write_atomically(pin, json.dumps(pinned))
            except (UserError, OSError) as error:
                log.warning("%s may not list all files, and cannot be checked: %s", pin, error)
        if pinned.get("listed", 0) > len(pinned["files"]):
            log.warning(
                f"{pin} pins only {len(pinned['files']):,} of the {pinned['listed']:,} files of "
                f"{self.repo}. To use them all, delete it. Runs that began with it then need "
                "checkpoint.allow_new_data."
            )
        return pinned


def _select(
    repo: str, names: list[str], configs: list[dict[str, Any]], subset: str, split: str
) -> list[str]:
    """Return the split's files, as the dataset's card lists them, or else by their names."""
    skip = r"(^|/)(\.|readme|(dataset_infos?|dataset_dict|state)\.json)"
    names = [n for n in names if named_format(n) in TEXT_FORMATS and not re.search(skip, n, re.I)]
    names = [name for name in names if not ABOUT_A_CORPUS.fullmatch(Path(name).name)]
    patterns: Any = None
    if configs:
        by_name = {config.get("config_name", "default"): config for config in configs}
        defaults = [
            name
            for name, config in by_name.items()
            if config.get("default") or name == "default" or len(configs) == 1
        ]
        config = by_name.get(subset or next(iter(defaults), ""))
        if config is None:
            raise UserError(
                f"name a subset of {repo}, as in {repo}:SUBSET. It has {', '.join(list(by_name)[:30])}."
            )
        patterns, subset = config.get("data_files"), config.get("data_dir", "")
    folder = f"{subset.strip('/')}/" if subset else ""
    names = [name for name in names if name.startswith(folder)]
    if patterns:
        globs = []
        for entry in _as_list(patterns):
            if not isinstance(entry, dict):
                entry = {"split": "train", "path": entry}
            if entry["split"] == split:
                globs += [folder + path for path in _as_list(entry["path"])]
        globs += [glob.replace("**/", "") for glob in globs]
        chosen = [name for name in names if any(fnmatch.fnmatchcase(name, glob) for glob in globs)]
    else:
        chosen = _with_word(names, SPLIT_WORDS.get(split, re.escape(split)))
        if split == "train" and not _with_word(names, "|".join(SPLIT_WORDS.values())):
            chosen = names
    if not chosen:
        raise UserError(
            f"{repo} has no files of text for the split {split!r}. Name one as {repo}:SUBSET:SPLIT."
        )
    tables = [name for name in chosen if named_format(name) in TABLE_FORMATS]
    others = [name for name in chosen if named_format(name) not in TABLE_FORMATS]
    fewer, more = sorted([tables, others], key=len)
    if fewer:
        log.warning(
            "%s has tables and other text. Left out are the fewer, such as %s.", repo, fewer[0]
        )
    return more


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _with_word(names: list[str], words: str) -> list[str]:
    return [name for name in names if re.search(rf"(?<![a-z])({words})(?![a-z])", name.lower())]
