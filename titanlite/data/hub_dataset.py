"""A Hugging Face dataset as a list of files, pinned to one revision and fetched one by one."""

import fnmatch
import hashlib
import json
import re
from pathlib import Path
from typing import Any

from titanlite import hub
from titanlite.config.load import read_json
from titanlite.data.formats import named_format
from titanlite.data.inputs import TABLE_FORMATS, TEXT_FORMATS
from titanlite.errors import UserError
from titanlite.files import write_atomically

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
        if not pin.exists():
            from huggingface_hub import HfApi

            with hub.reaching(f"the dataset {self.repo}", ADVICE):
                info = HfApi().dataset_info(self.repo, files_metadata=True, timeout=120)
            blobs = {file.rfilename: file.blob_id for file in info.siblings or ()}
            configs = (info.card_data and info.card_data.get("configs")) or []
            selected = _select(self.repo, sorted(blobs), configs, subset, split)
            files = {file: blobs[file] for file in selected}
            write_atomically(pin, json.dumps({"revision": info.sha, "files": files}))
        listing = read_json(pin)
        self.revision: str = listing["revision"]
        self.files: dict[str, str] = listing["files"]

    def download(self, file: str) -> Path:
        from huggingface_hub import hf_hub_download

        with hub.reaching(f"{file} of the dataset {self.repo}", ADVICE):
            return Path(
                hf_hub_download(self.repo, file, repo_type="dataset", revision=self.revision)
            )


def _select(
    repo: str, names: list[str], configs: list[dict[str, Any]], subset: str, split: str
) -> list[str]:
    """Return the split's files, as the dataset's card lists them, or else by their names."""
    skip = r"(^|/)(\.|readme|(dataset_infos?|dataset_dict|state)\.json)"
    names = [n for n in names if named_format(n) in TEXT_FORMATS and not re.search(skip, n, re.I)]
    patterns: Any = None
    if configs:
        by_name = {config["config_name"]: config for config in configs}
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
    return [name for name in chosen if named_format(name) not in TABLE_FORMATS] or chosen


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _with_word(names: list[str], words: str) -> list[str]:
    return [name for name in names if re.search(rf"(?<![a-z])({words})(?![a-z])", name.lower())]
