"""The experts' matmuls in 8 bits, with each operand quantised by the kernel that makes it."""

import functools
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor

from titanlite.ops.experts.grouped import ExpertTiling, join
from titanlite.ops.experts.grouped_matmuls import Multiply, product
from titanlite.ops.experts.quantized import QuantizedMatmuls
from titanlite.ops.quant.formats import Precision, Quantized, largest_magnitude
from titanlite.ops.triton import launch, quantize_kernels
from titanlite.ops.triton.quantize import RUN, Forms, Groups, Maker, Wanted, quantized
from titanlite.ops.triton.rows import TritonRows, sum_by_expert


class FusedQuantizedMatmuls(QuantizedMatmuls):
    """Activations and their gradients pass between the steps as `Forms`."""

    row_ops: TritonRows

    def __init__(
        self,
        tiling: ExpertTiling,
        row_ops: TritonRows,
        recipe: str,
        gradients: Collection[str],
        has_adapters: bool,
    ) -> None:
        """`gradients` names those that backward will ask for."""
        super().__init__(tiling, row_ops, Precision(recipe))
        self.gradients, self.has_adapters = gradients, has_adapters
        self.kept_columns: dict[Tensor, Quantized] = {}

    def high(self, rows: Forms) -> Tensor:
        return rows.high

    def up(
        self, x: Tensor, w13: Tensor, b13: Tensor | None, extra: Multiply | None = None
    ) -> tuple[Tensor, Forms]:
        pre = self._tokens_times(x, w13.mT, extra)
        maker = self._over_rows(quantize_kernels.activate_8_bits_kernel, (pre, b13))
        wanted = Wanted(pre.shape[1] // 2, high=self.has_adapters, rows=True)
        return pre, self._quantized(maker, self.tiling.all_rows, wanted)[0]

    def back(
        self,
        grad: Tensor,
        w2: Tensor,
        pre: Tensor,
        b13: Tensor | None,
        extra: Multiply | None = None,
    ) -> tuple[Forms, Tensor, Forms]:
        hidden, gradients = w2.shape[2], self.gradients
        back = self._tokens_times(grad, w2, extra)
        grad_scores = back.new_empty(len(back), dtype=torch.float32)
        kernel = quantize_kernels.activate_backward_8_bits_kernel
        maker = self._over_rows(kernel, (back, pre, b13), grad_scores)
        maker.constants["maxnreg"] = 255  # Left to choose, the assembler may spill to stay at 128.
        needs_high = self.has_adapters or "b13" in gradients
        grad_pre, weighted = self._quantized(
            maker,
            self.tiling.all_rows,
            Wanted(2 * hidden, needs_high, rows="x" in gradients, columns="w13" in gradients),
            Wanted(hidden, self.has_adapters, columns="w2" in gradients),
        )
        return grad_pre, grad_scores, weighted

    def multiplier(self, source: Any, weight: Tensor, by_token: bool) -> Multiply:
        right = self._quantize_weight(weight)
        peaks = self._token_peaks(source) if by_token else None
        is_one_block = len(self.tiling.row_blocks) == len(self.tiling.column_blocks) == 1

        def multiply(rows: slice, columns: slice) -> Tensor:
            if not by_token:
                left = Quantized(source.rows.data[rows], source.rows.scale[rows])
                return self.scaled_product(left, right, rows, columns)
            # The output's gradient goes on to w2's, so both its forms come of one gather.
            keeps = "w2" in self.gradients and is_one_block
            wanted = Wanted(source.shape[1], rows=True, columns=keeps, peaks=peaks)
            forms = self._gather_8_bits(source, rows, wanted)
            if keeps:
                self.kept_columns[source] = forms.columns
            return self.scaled_product(forms.rows, right, rows, columns)

        return multiply

    def outer_products(
        self, by_token: Tensor, by_row: Any, token_side_first: bool
    ) -> Callable[[slice], Tensor]:
        peaks = None if by_token in self.kept_columns else self._token_peaks(by_token)

        def multiply(columns: slice) -> Tensor:
            part = by_token[:, columns]
            if by_token in self.kept_columns:
                gathered = self.kept_columns.pop(by_token)
            else:
                wanted = Wanted(part.shape[1], columns=True, peaks=peaks)
                gathered = self._gather_8_bits(part, self.tiling.all_rows, wanted).columns
            sides = [self._as_matrix(each) for each in (gathered, by_row.columns)]
            return self.scaled_outer_products(*(sides if token_side_first else sides[::-1]))

        return multiply

    def bias_gradient(self, grad_pre: Forms) -> Tensor:
        return sum_by_expert(grad_pre.high, self.tiling.order.ends)

    def width(self, by_row: Any) -> int:
        return by_row.columns.data.shape[1]

    def _as_matrix(self, columns: Quantized) -> Quantized:
        return Quantized(columns.data[0], columns.scale[0] if self.mx else columns.scale)

    def _tokens_times(self, by_token: Tensor, weight: Tensor, extra: Multiply | None) -> Tensor:
        multiply = self.multiplier(by_token, weight, by_token=True)
        return join(self.tiling.row_blocks, 0, lambda rows: product(multiply, extra, rows))

    def _token_peaks(self, by_token: Tensor) -> Tensor | None:
        return self.local_amax(by_token) if self.recipe == "tensorwise" else None

    @functools.cached_property
    def _tokens(self) -> Tensor:
        return self.tiling.tokens.masked_fill(self.tiling.is_padding, -1)

    def _gather_8_bits(self, by_token: Tensor, rows: slice, wanted: Wanted) -> Forms:
        return self._quantized(_gatherer(by_token, self._tokens[rows]), rows, wanted)[0]

    def _over_rows(self, kernel: Any, values: tuple[Any, ...], *results: Tensor) -> Maker:
        """`values` end with the pre-activation and its bias."""
        pairs, slots, scores, ids, _ends = self.row_ops.routing
        inputs = *launch.contiguous(*values), pairs, slots, scores, ids, *results
        return Maker(kernel, inputs, {"N": values[-2].shape[1] // 2, "LIMIT": self.tiling.limit})

    def _quantized(self, maker: Maker, rows: slice, *wanted: Wanted) -> list[Forms]:
        count = rows.stop - rows.start
        has_owners = not self.mx and any(each.columns for each in wanted)
        owners = self.owners if has_owners else None
        groups = Groups(count, self.tiling.order.ends_within(rows), owners, count)
        return quantized(maker, groups, self.recipe, *wanted)

    def _quantize_weight(self, weight: Tensor) -> Quantized:
        """Return [experts, in, out] as [experts, out, in]. Forward's is a view of just that."""
        by_rows = weight.mT.is_contiguous()
        stored = weight.mT if by_rows else weight.contiguous()
        experts, height, width = stored.shape
        peaks = owners = None
        if self.recipe == "tensorwise":
            peaks = largest_magnitude(stored, (1, 2))[:, None]
        elif self.recipe == "rowwise" and not by_rows:
            peaks = largest_magnitude(stored, 1)
        count = experts * height
        ends = torch.arange(height, count + 1, height, device=stored.device, dtype=torch.int32)
        if not (self.mx or by_rows):
            owners = torch.arange(count // RUN, device=stored.device) // (height // RUN)
        wanted = Wanted(width, rows=by_rows, columns=not by_rows, peaks=peaks)
        groups = Groups(count, ends, owners, height)
        (forms,) = quantized(_gatherer(stored.flatten(0, 1), None), groups, self.recipe, wanted)
        if by_rows:
            return Quantized(*(each.unflatten(0, (experts, height)) for each in forms.rows))
        data, scale = forms.columns
        return Quantized(data, scale if self.mx else scale[..., None])


def _gatherer(source: Tensor, tokens: Tensor | None) -> Maker:
    assert source.stride(1) == 1
    inputs = source, tokens, source.stride(0)
    return Maker(quantize_kernels.gather_8_bits_kernel, inputs, {"N": source.shape[1]})
