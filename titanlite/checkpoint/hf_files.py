"""Reads parts of a Hugging Face folder's safetensors, and dequantises MXFP4 and block FP8."""

import math
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from titanlite.config.load import read_json
from titanlite.errors import UserError
from titanlite.nn.init import Region

INDEX = "model.safetensors.index.json"
E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
MX_BLOCK = 32


class HfTensors:
    def __init__(self, folder: Path) -> None:
        quantization = read_json(folder / "config.json").get("quantization_config") or {}
        if quantization.get("quant_method") not in (None, "mxfp4", "fp8"):
            raise UserError(
                f"{folder} is quantised by {quantization['quant_method']}. Only mxfp4 and block fp8 "
                "can be read: use the model's unquantised weights."
            )
        self.block = quantization.get("weight_block_size") or (128, 128)
        names = ["model.safetensors"]
        if (folder / INDEX).exists():
            names = sorted(set(read_json(folder / INDEX).get("weight_map", {}).values()))
        elif not (folder / names[0]).exists():
            raise UserError(
                f"{folder} has no model.safetensors. Pickled weights are never loaded: convert "
                "them first."
            )
        self.files: dict[str, Path] = {}
        self.stored: dict[str, tuple[int, ...]] = {}
        for file in (folder / Path(name).name for name in names):
            with self._open(file) as tensors:
                for name in tensors.keys():  # noqa: SIM118
                    self.files[name] = file
                    self.stored[name] = tuple(tensors.get_slice(name).get_shape())
        self.shapes: dict[str, tuple[int, ...]] = {}
        for name, shape in self.stored.items():
            if name.endswith("_blocks"):
                experts, outputs, blocks, _ = shape
                self.shapes[name.removesuffix("_blocks")] = (experts, blocks * MX_BLOCK, outputs)
            elif not name.endswith(("_scales", "_scale_inv")):
                self.shapes[name] = shape

    def read(self, name: str, region: Region) -> Tensor:
        if name not in self.stored:
            return self._mxfp4(name, region)
        values = self._raw(name, region)
        if values.itemsize > 1:
            return values
        sizes = zip(self.stored[name], self.block, strict=False)
        blocks = tuple(math.ceil(size / block_size) for size, block_size in sizes)
        if len(region) != 2 or self.stored.get(f"{name}_scale_inv") != blocks:
            raise UserError(
                f"{self.files[name]}: {name}_scale_inv does not hold one scale for each block of "
                f"{self.block[0]} x {self.block[1]}. Correct weight_block_size in config.json, or "
                "use the model's unquantised weights."
            )
        scales = self._raw(f"{name}_scale_inv", (slice(None),)).float()
        rows, columns = (
            torch.arange(s.start, s.stop) // size
            for s, size in zip(region, self.block, strict=True)
        )
        return values.float() * scales[rows][:, columns]

    def _mxfp4(self, name: str, region: Region) -> Tensor:
        """Dequantise [experts, outputs, blocks, 16] bytes, each of two values, low half first."""
        experts, inputs, outputs = region
        values = torch.tensor([*E2M1, *(-value for value in E2M1)], dtype=torch.bfloat16)
        out = torch.empty([s.stop - s.start for s in region], dtype=torch.bfloat16)
        for row, expert in zip(out, range(experts.start, experts.stop), strict=True):
            part = (slice(expert, expert + 1), outputs)
            packed = self._raw(f"{name}_blocks", part)[0].int()
            exponents = self._raw(f"{name}_scales", part)[0].int()
            block = values[torch.stack([packed & 15, packed >> 4], -1).flatten(-2)]
            row.copy_((block * torch.exp2(exponents - 127.0)[..., None]).flatten(-2)[:, inputs].T)
        return out

    def _raw(self, name: str, region: Region) -> Tensor:
        if name not in self.files:
            folder = next(iter(self.files.values())).parent
            raise UserError(f"{folder} has quantised weights but no {name}.")
        with self._open(self.files[name]) as tensors:
            return tensors.get_slice(name)[region]

    @staticmethod
    def _open(file: Path) -> Any:
        try:
            return safe_open(file, "pt")
        except (OSError, SafetensorError) as error:
            raise UserError(f"cannot read {file}: {error}. Download it again.") from None
