"""Rough figures for a layout, from parameter counts alone. They decide only what is traced."""

from titanlite import plugins
from titanlite.parallel.layout import Layout
from titanlite.plan.cards import Card
from titanlite.train.job import Job

TOTAL_BYTES = 8
"""Under `debug.layout_invariant` a gradient adds up in an int64, which stays on the card."""


def state_bytes_each(job: Job) -> float:
    """Return the mean bytes for each parameter of its weight, its gradient and its moments.

    A plug-in's optimizer may have no state, so only a trace counts that.
    """
    config = job.config
    if config.lora.rank:
        return 2
    size = 4 if config.training.dtype == "float32" else 2
    has_totals = config.debug.layout_invariant and not job.offloads
    gradients = job.trained.parameters * (TOTAL_BYTES if has_totals else size)
    moments = 2 * job.trained.parameters - job.trained.by_muon
    moments *= 2 if config.optimizer.moment_dtype == "bfloat16" else size
    has_moments = config.optimizer.name not in plugins.OPTIMIZERS
    return size + (gradients + (moments if has_moments else 0)) / job.cost.parameters


def guess_bytes(job: Job, layout: Layout) -> float:
    """Guess a rank's peak with everything recomputed."""
    model, cost = job.model, job.cost
    on_host = job.config.training.enable_cpu_offload and not job.config.lora.rank
    shards = layout.pipeline * layout.shard * layout.sequence
    # A search starts from microbatches of one row, unless their size decides the bits.
    is_invariant = job.config.debug.layout_invariant
    rows, always_on_card = (job.batching.microbatch, TOTAL_BYTES) if is_invariant else (1, 0)
    state = (always_on_card if on_host else state_bytes_each(job)) * cost.parameters / shards
    routed = _routed_in_a_layer(job)
    layer = routed / layout.expert + max(0, max(cost.layer_parameters) - routed) / layout.tensor
    gathered = max(8 * cost.embedding_parameters, 14 * layer)
    if layout.pipeline > 1:  # A pipeline keeps its stage's weights gathered.
        gathered += 6 * _stage_parameters(job, layout)
    return state + gathered + rows * _row_bytes(job, layout) * (model.n_blocks + 40)


def guess_seconds(job: Job, layout: Layout, card: Card, rows: int) -> float:
    """Guess a step's compute, and the traffic that it does not hide."""

    def rate(span: int, ring: bool = False) -> float:
        """A ring leaves a node over all of its network cards."""
        if span <= card.gpus_per_node:
            return 1e9 * card.node_gb_s
        of_node = min(card.node_gb_s, card.network_gb_s * card.gpus_per_node / layout.tensor)
        return 1e9 * (of_node if ring else card.network_gb_s)

    microbatches = rows / layout.data
    per_round = min(microbatches, 4 * layout.pipeline) if layout.pipeline > 1 else 1
    flops = job.cost.flops_per_token * rows * job.config.training.seq_len / layout.ranks
    compute = flops / (card.tflops * 1e12) * (1 + (layout.pipeline - 1) / per_round)

    each_byte = 2 * (layout.tensor - 1) / rate(layout.tensor)
    each_byte += 8 * (1 - 1 / layout.context) / rate(layout.sequence)
    hops = [layout.expert // layout.expert_nodes, layout.expert_nodes]
    for places, span in zip(hops, (hops[0], layout.expert), strict=True):
        each_byte += 2 * min(places - 1, 1.5 * job.model.top_k) / rate(span)
    layers = job.model.n_layers / layout.pipeline
    activations = microbatches * layers * _row_bytes(job, layout) * each_byte

    stage, sharers = _stage_parameters(job, layout), layout.shard * layout.sequence
    weights = 8 * stage * (1 - 1 / sharers) / rate(sharers, ring=True)
    weights *= microbatches / per_round
    if layout.pipeline == 1:  # Each block's weights come under the block before.
        weights = max(weights / job.model.n_layers, weights - compute)
    if layout.replicate > 1:
        weights += 8 * (1 - 1 / layout.replicate) * stage / sharers / rate(layout.ranks)
    return compute + activations + weights


def _routed_in_a_layer(job: Job) -> int:
    model = job.model
    return 3 * model.num_experts * model.dim * model.moe_inter_dim if model.moe_layers else 0


def _stage_parameters(job: Job, layout: Layout) -> float:
    """Count the weights of its stage that a rank gathers."""
    routed = _routed_in_a_layer(job) * len(job.model.moe_layers)
    others = job.cost.parameters - routed
    return (routed / layout.expert + others / layout.tensor) / layout.pipeline


def _row_bytes(job: Job, layout: Layout) -> float:
    return 2 * job.model.dim * job.config.training.seq_len / layout.sequence
