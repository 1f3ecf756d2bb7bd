"""flash-linear-attention's kernels for the gated delta rule, from its package fla-core.

Its public function breaks a compiled graph, and its packed form reads the host. So this calls the
two halves under that function, on whole rows. pyproject.toml holds them to one minor release.
"""

import importlib.util

from torch import Tensor
from torch.torch_version import TorchVersion

from titanlite.ops.devices import Capability

CHUNK = 64
# With an older Triton, fla refuses its backward on Hopper as wrong, and warns of faults on Blackwell.
OLDEST_TRITON = "3.7.1"


def is_installed() -> bool:
    return all(importlib.util.find_spec(name) for name in ("fla", "triton"))


def obstacle(capability: Capability | None) -> str | None:
    """Say what this machine's packages lack for such a card, if anything, with the remedy."""
    if not is_installed():
        return "those kernels are not installed. Add them with `pip install 'fla-core~=0.6.2'`"
    import triton

    if capability and capability >= (9, 0) and TorchVersion(triton.__version__) < OLDEST_TRITON:
        return (
            f"on this card those kernels need Triton {OLDEST_TRITON}, and this is "
            f"{triton.__version__}. PyTorch 2.14 comes with a newer one"
        )
    return None


def forward(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> list[Tensor]:
    """Return the result, and then what `backward` needs: the sums of g, and the chunks' inverses."""
    from fla.ops.gated_delta_rule.chunk_fwd import chunk_gated_delta_rule_fwd

    sums, out, inverses, *_ = chunk_gated_delta_rule_fwd(
        q=q, k=k, v=v, g=g, beta=beta, scale=1.0, chunk_size=CHUNK,
        initial_state=None, output_final_state=False,
    )  # fmt: skip
    return [out, sums, inverses]


def backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, beta: Tensor, sums: Tensor, inverses: Tensor
) -> list[Tensor]:
    from fla.ops.gated_delta_rule.chunk_bwd import chunk_gated_delta_rule_bwd

    d_q, d_k, d_v, d_beta, d_g, *_ = chunk_gated_delta_rule_bwd(
        q=q, k=k, v=v, g=sums, beta=beta, A=inverses, do=grad, scale=1.0, chunk_size=CHUNK,
        initial_state=None, dht=None,
    )  # fmt: skip
    return [d_q, d_k, d_v, d_g, d_beta]
