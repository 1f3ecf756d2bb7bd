"""What every layer is told about the current forward pass, and what the layers report back."""

from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from titanlite.errors import UserError
from titanlite.ops.backends import Kernels
from titanlite.ops.rope import rotate

ROUTING_STATS = ("expert_load", "router_entropy", "overflow")
ATTENTION_PEAK, RESIDUAL_NORMS = PROBES = "attention_peak", "residual_norms"
"""A layer's statistics that are not summed: one for each head, and one for each token."""
OWN_NAMES = ("aux_loss", "z_loss", "output_z_loss", "mtp_loss", *PROBES)
"""What the built-in parts report, and a plug-in therefore cannot."""


class Outputs:
    """The named losses and statistics of one forward pass. They add across microbatches and ranks.

    It is not a dataclass, because FSDP copies the dataclasses among a module's arguments.
    """

    def __init__(self) -> None:
        self.losses: dict[str, Tensor] = {}
        """Terms to minimise besides the language loss, already times their coefficients."""
        self.stats: dict[str, Tensor] = {}
        """Values without gradients, which the step's one host read brings back."""
        self.language_loss: Tensor | None = None
        """It is kept only under `debug.layout_invariant`."""
        self.token_losses: Tensor | None = None
        """[batch, seq], from the output layer: each label's cross-entropy, or 0 if it does not count."""
        self.logit_peak: Tensor | None = None

    def add(self, losses: dict[str, Tensor], stats: dict[str, Tensor], prefix: str = "") -> None:
        for table, new in ((self.losses, losses), (self.stats, stats)):
            for name, value in new.items():
                key = prefix + name
                table[key] = table[key] + value if key in table else value

    def add_loss(self, name: str, mean: Tensor, coeff: float) -> None:
        self.add({name: coeff * mean}, {name: mean.detach()})

    def add_stat(self, name: str, value: Tensor) -> None:
        self.add({}, {name: value})

    def take_losses(self) -> dict[str, Tensor]:
        """Return the losses and forget them, so that nothing here keeps an autograd graph alive."""
        losses, self.losses = self.losses, {}
        return losses


class Ahead(NamedTuple):
    """What one depth of multi-token prediction reads and predicts."""

    tokens: Tensor
    labels: Tensor
    label_weight: float | Tensor = 1.0


@dataclass(frozen=True)
class ForwardContext:
    kernels: Kernels
    positions: Tensor | None = None
    """[batch or 1, seq]: each token's place in its row, or in its document if those are masked."""
    documents: Tensor | None = None
    """Set if documents are masked: 0, and then each one's end in the flattened batch, as int32."""
    token_weight: float = 1.0
    """One over the number of tokens in the whole step, on all ranks."""
    row_weight: float = 1.0
    """One over the number of its rows."""
    label_weight: Tensor | None = None
    """Under loss masks, one over the number of its labels that count."""
    ahead: tuple[Ahead, ...] = ()
    """An entry for each depth of multi-token prediction. With none, those layers do not run."""
    seed_key: str = ""
    """Names this rank's tokens of the microbatch, alike on any layout."""
    rotation: tuple[Tensor, Tensor] | None = None
    """The cosines and sines of the positions. The decoder fills them in."""
    cache: tuple[Tensor, ...] | None = None
    """When generating, what this layer's mixer returned from `new_cache`."""
    # torch.compile can trace a function here, and not a class.
    outputs: Outputs = field(default_factory=lambda: Outputs())
    row_positions: Tensor | None = None
    """The positions of whole rows, if context parallelism gives this rank a part of each."""

    def rotate(self, x: Tensor, interleaved: bool = False) -> Tensor:
        """Apply the rotary position embedding to the first `rope_dim` of [batch, seq, heads, width]."""
        assert self.rotation is not None
        width = 2 * self.rotation[0].shape[-1]
        if x.shape[-1] == width:
            return rotate(x, *self.rotation, interleaved)
        rotated, rest = x.split([width, x.shape[-1] - width], -1)
        return torch.cat([rotate(rotated, *self.rotation, interleaved), rest], -1)

    def add_loss(self, name: str, values: Tensor, coeff: float) -> None:
        """Also minimise `coeff` times the whole step's mean of `values`, and log that mean.

        `values` is summed, and divided by the step's number of tokens. So neither accumulation nor
        the layout changes the gradient.
        """
        self.outputs.add_loss(name, self._share_of_mean(name, values), coeff)

    def add_metric(self, name: str, values: Tensor) -> None:
        """Log the sum of `values` over the whole step, divided by its number of tokens."""
        self.outputs.add_stat(name, self._share_of_mean(name, values.detach()))

    def _share_of_mean(self, name: str, values: Tensor) -> Tensor:
        if name in ROUTING_STATS + OWN_NAMES:
            raise UserError(f"a plug-in logs {name!r}, and so does titanlite. Choose another name.")
        if values.dim() == 0:
            raise UserError(
                f"{name!r} is one number, so its weight would depend on the microbatch's size. Give "
                "a value for each token, and do not take their mean."
            )
        return values.float().sum() * self.token_weight


class Inputs(NamedTuple):
    """The decoder's arguments for one microbatch."""

    tokens: Tensor
    labels: Tensor
    context: ForwardContext
