"""The hardware that a plan is made for."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Card:
    name: str
    memory_gib: float
    tflops: float
    """Dense bf16."""
    node_gb_s: float
    """What one GPU can send to the others in its node."""
    network_gb_s: float
    """What one GPU can send to other nodes."""
    gpus_per_node: int = 8
    has_fp8: bool = True
    capability: tuple[int, int] | None = (9, 0)
    """It decides which kernels run. A CPU has none."""


# Rates are NVIDIA's, for the SXM cards with one network card each: 200 Gbit/s beside the A100 and
# 400 beside the others. Memory is a little under the nominal size, as the driver reports it.
CARDS = {
    card.name: card
    for card in (
        Card("a100", 79.1, 312, 300, 25, has_fp8=False, capability=(8, 0)),
        Card("h100", 79.1, 989, 450, 50),
        Card("h200", 139.7, 989, 450, 50),
        Card("b200", 178.3, 2250, 900, 50, capability=(10, 0)),
        Card("rtx4090", 23.5, 165, 32, 3, capability=(8, 9)),
    )
}
