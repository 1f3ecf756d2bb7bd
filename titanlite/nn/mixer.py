"""A mixer is the part of a block through which tokens see each other."""

from typing import ClassVar, NamedTuple

from torch import Tensor, nn

from titanlite import plugins
from titanlite.errors import UserError
from titanlite.nn.block_config import MixerConfig, block_configs
from titanlite.nn.config import ModelConfig
from titanlite.nn.context import ForwardContext
from titanlite.nn.sharding import Sharding


class Heads(NamedTuple):
    """The heads that each kind of parallelism splits, and what an error calls them."""

    tensor: int
    context: int
    tensor_name: str = "key-value heads"
    context_name: str = "heads"


class Mixer(nn.Module):
    """It is built from a `MixerConfig`. A subclass does not inherit `sharding`, `overlaps_transfers`,
    `new_cache` or `logit_powers`.
    """

    sharding: ClassVar[Sharding] = Sharding()
    handles: ClassVar[tuple[str, ...]] = ()
    """The keys in `_optional_keys` that it builds, or that mean nothing to it. Others are refused."""
    overlaps_transfers: ClassVar[bool] = False
    """It reads its input only through `self.project`, and ends with its last linear layer. Tensor
    parallelism then runs those matmuls under its transfers."""
    op: ClassVar[str] = "attention"
    """The op of `ops/backends.py` that joins its tokens."""

    def forward(self, x: Tensor, context: ForwardContext) -> Tensor:
        """Map [batch, seq, dim] to the same shape. No token may see a later one."""
        raise NotImplementedError

    @staticmethod
    def heads_to_split(config: MixerConfig) -> Heads:
        return Heads(config.n_kv_heads, config.n_heads)

    def flops_per_token(self, seq_len: int) -> int:
        """Count forward and backward's FLOPs, other than the matmuls with its weights."""
        return 0

    def logit_powers(self) -> dict[str, list[float]]:
        """For `optimizer.qk_clip`, name the linear layers that make the logits of `self.attend`.

        Multiplying a head's rows by a factor to these powers multiplies its logits by the factor.
        """
        return {}

    def new_cache(self, length: int, like: Tensor) -> tuple[Tensor, ...]:
        """Return the tensors that `context.cache` holds while one row of `length` is generated.

        If a mixer does not define this, `generate` reads the whole text again for each new token.
        """
        raise NotImplementedError


def check_handled_keys(model: ModelConfig) -> None:
    """Refuse a model that asks a plug-in's mixer for something that it would leave out."""
    for layer, block in enumerate(block_configs(model)):
        if mixer := plugins.MIXERS.get(block.mixer.kind):
            asked = _optional_keys(block.mixer, model.mask_documents)
            if ignored := [key for key in asked if key not in mixer.handles]:
                raise UserError(
                    f"the model sets {', '.join(ignored)}, which the mixer {block.mixer.kind!r} of "
                    f"layer {layer} does not list in `handles`. Turn that off, choose another "
                    "model.name, or build it in the mixer and list it."
                )


def _optional_keys(config: MixerConfig, mask_documents: bool) -> list[str]:
    """Name the model's keys that ask this layer's mixer for more than the plainest attention."""
    asked = {
        "attention_bias": config.bias,
        "attention_gate": config.gate,
        "qk_norm": config.qk_norm,
        "sinks": config.sinks,
        "sliding_window": config.window,
        "mask_documents": mask_documents,
        "kv_lora_rank": config.kv_lora_rank,
    }
    return [key for key, is_set in asked.items() if is_set]
