"""Reads a base model and LoRA adapters as the merged model."""

from collections.abc import Mapping
from pathlib import Path

from torch import Tensor

from titanlite.checkpoint.weights import Checkpoint, WeightSource
from titanlite.nn.init import Region
from titanlite.transforms.lora import ADAPTER


class Adapted(WeightSource):
    def __init__(
        self,
        path: Path,
        base: WeightSource,
        base_name: str,
        own: dict[str, Tensor],
        rank: int,
        scale: float,
    ) -> None:
        """`own` has the adapters, and any tensor that replaces the base's, under our names."""
        super().__init__(path, base.family_name, base.config)
        self.base, self.base_name, self.own = base, base_name, own
        self.rank, self.scale, self.seed = rank, scale, base.seed
        self.was_registered = base.was_registered

    @property
    def tokenizer_path(self) -> Path:
        if (self.path / "tokenizer").is_dir():
            return self.path / "tokenizer"
        return self.path if (self.path / "tokenizer.json").exists() else self.base.tokenizer_path

    def check(self, wanted: Mapping[str, Tensor]) -> None:
        self.base.check(wanted)

    def read(self, name: str, shape: tuple[int, ...], region: Region) -> Tensor:
        if name in self.own:
            return self.own[name][region]
        weight = self.base.read(name, shape, region)
        if name + ADAPTER + "a" not in self.own:
            return weight
        *experts, rows, columns = region
        a, b = (self.own[name + ADAPTER + part].float() for part in "ab")
        b_rows, a_columns = b[(*experts, rows)], a[(*experts, slice(None), columns)]
        return weight.float() + self.scale * b_rows @ a_columns


def from_checkpoint(checkpoint: Checkpoint, base: WeightSource) -> Adapted:
    base.was_adapted = True
    tensors, lora = checkpoint.tensors, checkpoint.state["lora"]
    own = {
        name.removeprefix("model."): tensors.read(name, tuple(slice(0, size) for size in shape))
        for name, shape in tensors.shapes.items()
        if name.startswith("model.")
    }
    base_name = str(base.path.resolve()) if Path(lora["base"]).is_absolute() else lora["base"]
    adapted = Adapted(checkpoint.path, base, base_name, own, lora["rank"], lora["scale"])
    adapted.config, adapted.seq_len = checkpoint.config, checkpoint.seq_len
    return adapted
