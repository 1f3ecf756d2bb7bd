"""Reads parts of a Hugging Face folder's safetensors, and dequantises MXFP4 and block FP8."""

import math
from pathlib import Path

import torch
from torch import Tensor

from titanlite.checkpoint.safetensor_files import open_safetensors
from titanlite.config.load import read_json
from titanlite.errors import UserError
from titanlite.nn.init import Region

E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
MX_BLOCK = 32


def text_name(name: str) -> str:
    """Drop the wrapper that a multimodal class puts around its text model."""
    return name.replace("model.language_model.", "model.", 1).removeprefix("language_model.")


class HfTensors:
    def __init__(self, folder: Path, unwraps: bool = False) -> None:
        """With `unwraps`, a multimodal class's text model has the names that it would have alone."""
        config = read_json(folder / "config.json") if (folder / "config.json").exists() else {}
        quantization = config.get("quantization_config") or {}
        if quantization.get("quant_method") not in (None, "mxfp4", "fp8"):
            raise UserError(
                f"{folder} is quantised by {quantization['quant_method']}. Only mxfp4 and block fp8 "
                "can be read: use the model's unquantised weights."
            )
        self.block = quantization.get("weight_block_size") or (128, 128)
        self.folder, self.stored = folder, open_safetensors(folder)
        self.shapes: dict[str, tuple[int, ...]] = {}
        for name, shape in self.stored.shapes.items():
            if name.endswith("_blocks") and len(shape) in (3, 4):
                experts, outputs, inputs = shape[:3]
                inputs *= MX_BLOCK if len(shape) == 4 else 1
                self.shapes[name.removesuffix("_blocks")] = (experts, inputs, outputs)
            elif not name.endswith(("_scales", "_scale_inv")):
                self.shapes[name] = shape
        self.stored_names = {text_name(n) if unwraps else n: n for n in self.shapes}
        self.shapes = {name: self.shapes[stored] for name, stored in self.stored_names.items()}

    def read(self, name: str, region: Region) -> Tensor:
        stored, name = self.stored.shapes, self.stored_names[name]
        if name not in stored and len(stored[f"{name}_blocks"]) == 3:
            # torchtitan 0.2 gives its unquantised [experts, outputs, inputs] this name.
            experts, inputs, outputs = region
            return self._raw(f"{name}_blocks", (experts, outputs, inputs)).mT
        if name not in stored:
            return self._mxfp4(name, region)
        values = self._raw(name, region)
        if values.itemsize > 1:
            return values
        sizes = zip(stored[name], self.block, strict=False)
        blocks = tuple(math.ceil(size / block_size) for size, block_size in sizes)
        if len(region) != 2 or stored.get(f"{name}_scale_inv") != blocks:
            raise UserError(
                f"{self.folder}: {name}_scale_inv does not hold one scale for each block of "
                f"{self.block[0]} x {self.block[1]}. Correct weight_block_size in config.json, or "
                "use the model's unquantised weights."
            )
        scales = self._raw(f"{name}_scale_inv", ()).float()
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
        if name not in self.stored.shapes:
            raise UserError(f"{self.folder} has quantised weights but no {name}.")
        shape = self.stored.shapes[name]
        return self.stored.read(name, (*region, *(slice(0, size) for size in shape[len(region) :])))
