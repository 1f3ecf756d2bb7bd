"""A Hugging Face dataset as a list of files, pinned to one revision and fetched one by one."""

import fnmatch
import hashlib
import json
import re
from pathlib import Path
from typing import Any

from titanlite import hub
from titanlite.config.load import read_json
from titanlite.data.inputs import TEXT_FORMATS, file_format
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
        """`name` is owner/name[:subset[:split]]."""
        self.repo, subset, split = [*name.split(":"), "", ""][:3]
        split = split or default_split
        pin = (
            cache
            / f"hub-{hashlib.sha256(f'{self.repo}:{subset}:{split}'.encode()).hexdigest()[:24]}.json"
        )
        if not pin.exists():
            from huggingface_hub import HfApi

            with hub.reaching(f"the dataset {self.repo}", ADVICE):
                info = HfApi().dataset_info(self.repo, files_metadata=True, timeout=120)
            blobs = {file.rfilename: file.blob_id for file in info.siblings or ()}
            configs = (info.card_data and info.card_data.get("configs")) or []
            files = {
                file: blobs[file]
                for file in _select(self.repo, sorted(blobs), configs, subset, split)
            }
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
    """Follow the dataset's card if it lists files, and otherwise go by folder and file names."""
    skip = r"(^|/)(\.|readme|dataset_infos?\.json)"
    names = [n for n in names if file_format(n) in TEXT_FORMATS and not re.search(skip, n, re.I)]
    patterns: Any = None
    if configs:
        by_name = {config["config_name"]: config for config in configs}
        defaults = [
            n for n, c in by_name.items() if c.get("default") or n == "default" or len(configs) == 1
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
        entries = [
            e if isinstance(e, dict) else {"split": "train", "path": e} for e in _listed(patterns)
        ]
        globs = [folder + g for e in entries if e["split"] == split for g in _listed(e["path"])]
        globs += [g.replace("**/", "") for g in globs]
        chosen = [name for name in names if any(fnmatch.fnmatchcase(name, g) for g in globs)]
    else:
        chosen = _named(names, SPLIT_WORDS.get(split, re.escape(split)))
        if split == "train" and not _named(names, "|".join(SPLIT_WORDS.values())):
            chosen = names
    if not chosen:
        raise UserError(
            f"{repo} has no text, JSON or Parquet files for the split {split!r}. Name one as {repo}:SUBSET:SPLIT."
        )
    return chosen


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _named(names: list[str], words: str) -> list[str]:
    return [name for name in names if re.search(rf"(?<![a-z])({words})(?![a-z])", name.lower())]
