"""How many ranks do what. It is only arithmetic, so a bad layout is refused before any process starts."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from titanlite import plugins
from titanlite.config.schema import Config, Parallelism
from titanlite.errors import UserError
from titanlite.nn.block import mixer_class, part_classes
from titanlite.nn.block_config import block_configs
from titanlite.nn.config import ModelConfig
from titanlite.nn.mixer import Heads
from titanlite.nn.sharding import sharding_of

KEYS = {
    "replicate": "data_parallel_replicate_degree",
    "shard": "data_parallel_shard_degree",
    "expert": "expert_parallel_degree",
    "tensor": "tensor_parallel_degree",
    "context": "context_parallel_degree",
    "pipeline": "pipeline_parallel_degree",
}
SCHEDULES = {"1f1b": False, "interleaved1f1b": True}


@dataclass(frozen=True)
class Layout:
    """Ranks are numbered by pipeline, replicate, shard, context and tensor, the last the fastest."""

    replicate: int = 1
    shard: int = 1
    expert: int = 1
    """It adds no ranks: each copy of a stage splits its experts over this many of its own."""
    tensor: int = 1
    context: int = 1
    pipeline: int = 1
    stages: int = 1
    expert_nodes: int = 1
    """With more than one, tokens go to a node first, and from there to its ranks."""

    @property
    def data(self) -> int:
        """How many ranks read different rows."""
        return self.replicate * self.shard

    @property
    def sequence(self) -> int:
        """How many ranks share a row's tokens."""
        return self.context * self.tensor

    @property
    def ranks(self) -> int:
        return self.pipeline * self.data * self.sequence

    def __str__(self) -> str:
        return (
            ", ".join(f"{kind} {n}" for kind in KEYS if (n := getattr(self, kind)) > 1)
            or "one process"
        )

    def on_nodes_of(self, ranks: int) -> "Layout":
        """Return the layout on nodes of that many ranks. Two hops need whole nodes of several."""
        nodes, rest = divmod(self.expert, ranks)
        return replace(self, expert_nodes=1 if rest or ranks == 1 else nodes)

    def flags(self, settings: Parallelism) -> str:
        """Return the flags that turn `settings` into this layout."""
        degrees = {key: getattr(self, kind) for kind, key in KEYS.items()} | {KEYS["shard"]: -1}
        return " ".join(
            f"--parallelism.{key}={n}" for key, n in degrees.items() if n != getattr(settings, key)
        )


@dataclass(frozen=True)
class Batching:
    rows: int
    """The rows of one step, on all ranks."""
    microbatch: int
    accumulation: int
    """Microbatches in one step."""
    per_round: int = 1
    """Microbatches in one run of the pipeline's schedule."""


def divisors(number: int) -> list[int]:
    small = [n for n in range(1, math.isqrt(number) + 1) if number % n == 0]
    return sorted({*small, *(number // n for n in small)})


def one_of(options: list[int]) -> str:
    return " or ".join(filter(None, [", ".join(map(str, options[:-1])), str(options[-1])]))


def plan_layout(config: Config, model: ModelConfig, ranks: int) -> Layout:
    settings, seq_lens = config.parallelism, _seq_lens(config)
    degrees = {kind: getattr(settings, key) for kind, key in KEYS.items()}
    degrees["expert"] = degrees["expert"] if model.moe_layers else 1
    others = math.prod(degrees[kind] for kind in ("replicate", "tensor", "context", "pipeline"))
    if degrees["shard"] == -1:
        degrees["shard"] = max(1, ranks // others)
    layout = Layout(**degrees, stages=_stages(settings, model, degrees["pipeline"]))
    if layout.ranks != ranks:
        used = [
            f"parallelism.{KEYS[k]} = {n}" for k, n in degrees.items() if n > 1 and k != "expert"
        ]
        fault = (
            f"the layout ({' and '.join(used) or 'parallelism.data_parallel_shard_degree = 1'}) needs "
            f"{layout.ranks} ranks, and there are {ranks}. Change NGPU, or the layout."
        )
    else:
        undeclared, mixers = _undeclared(config, model), _heads_to_split(model)
        fault = next(_faults(layout, model, seq_lens, undeclared, mixers), "")
    if fault:
        working = [each for each in possible_layouts(config, model, ranks) if _runs(config, each)]
        if (
            config.debug.layout_invariant
        ):  # Other degrees would change the bits, so they are a last resort.
            kept = layout.tensor, layout.context
            working = [each for each in working if (each.tensor, each.context) == kept] or working
        nearest = sorted(working, key=lambda other: _distance(layout, other))
        lines = [f"  {other.flags(settings)}  # {other}" for other in nearest[:3]]
        heading = (
            f"The nearest layouts that work on {ranks} ranks:"
            if lines
            else f"No layout of {ranks} ranks suits this model and batch. Change NGPU, or "
            "training.global_batch_size."
        )
        raise UserError("\n".join([fault, heading, *lines]))
    return layout


def _runs(config: Config, layout: Layout) -> bool:
    """Whether the job's batch and schedule, as they are, suit a layout that suits its model."""
    try:
        plan_batching(config, layout)
    except UserError:
        return False
    return layout.pipeline == 1 or _interleaves(config.parallelism) is not None


def _interleaves(config: Parallelism) -> bool | None:
    """Return None for a schedule that is not supported."""
    return SCHEDULES.get(config.pipeline_parallel_schedule.lower().replace("_", ""))


def possible_layouts(config: Config, model: ModelConfig, ranks: int) -> Iterator[Layout]:
    undeclared, mixers = _undeclared(config, model), _heads_to_split(model)
    heads = divisors(math.gcd(ranks, *(each.context for each in mixers)))
    experts = divisors(math.gcd(ranks, model.num_experts)) if model.moe_layers else [1]
    for pipeline, tensor, context in itertools.product(divisors(ranks), heads, heads):
        data, rest = divmod(ranks, pipeline * tensor * context)
        for replicate, expert in itertools.product([] if rest else divisors(data), experts):
            if pipeline > model.n_layers:
                return
            stages = _stages(config.parallelism, model, pipeline)
            layout = Layout(replicate, data // replicate, expert, tensor, context, pipeline, stages)
            if not any(_faults(layout, model, _seq_lens(config), undeclared, mixers)):
                yield layout


def _distance(a: Layout, b: Layout) -> float:
    return sum(
        abs(math.log(getattr(a, kind) / getattr(b, kind))) * (0.1 if kind == "shard" else 1)
        for kind in KEYS
    )


def _seq_lens(config: Config) -> dict[str, int]:
    lengths = {"training.seq_len": config.training.seq_len}
    for number, phase in enumerate(config.training.phases, 1):
        if phase.seq_len:
            lengths[f"the seq_len of entry {number} of training.phases"] = phase.seq_len
    return lengths | (
        {"validation.seq_len": config.validation.seq_len} if config.validation.enable else {}
    )


def _stages(config: Parallelism, model: ModelConfig, pipeline: int) -> int:
    name, interleaved = config.pipeline_parallel_schedule, _interleaves(config)
    if interleaved is None and config.pipeline_parallel_degree > 1:
        zero_bubble = any(part in name.lower() for part in ("zero", "zb", "dualpipe"))
        why = (
            "would run the hand-written backward of the experts and the loss twice"
            if zero_bubble
            else "is not supported"
        )
        raise UserError(
            f'parallelism.pipeline_parallel_schedule = "{name}" {why}. Use "1F1B" or "Interleaved1F1B".'
        )
    if not interleaved or pipeline == 1:
        return pipeline
    layers = config.pipeline_parallel_layers_per_stage
    return pipeline * max(2, model.n_layers // (layers * pipeline) if layers else 2)


def _undeclared(config: Config, model: ModelConfig) -> dict[str, str]:
    """For tensor and for context parallelism, name a part that does not declare it, if one does not."""
    parts = dict(part for block in block_configs(model) for part in part_classes(block))
    shardings = {name: sharding_of(part) for name, part in parts.items()}
    for name in config.training.extra_losses:
        shardings[f"the loss {name!r}"] = plugins.LOSSES[name].sharding
    return {
        kind: name
        for name, sharding in shardings.items()
        for kind in ("tensor", "context")
        if not getattr(sharding, f"{kind}_parallel")
    }


def _heads_to_split(model: ModelConfig) -> list[Heads]:
    mixers = (block.mixer for block in block_configs(model))
    return list(dict.fromkeys(mixer_class(mixer).heads_to_split(mixer) for mixer in mixers))


def _faults(
    layout: Layout,
    model: ModelConfig,
    seq_lens: dict[str, int],
    undeclared: dict[str, str],
    mixers: list[Heads],
) -> Iterator[str]:
    for kind, part in undeclared.items():
        if (degree := getattr(layout, kind)) > 1:
            yield (
                f"parallelism.{KEYS[kind]} = {degree}, but {part} does not declare {kind} "
                "parallelism. docs/extending.md shows how it can."
            )
    must_divide = [
        ("expert", layout.expert, model.num_experts, "the model's {} experts"),
        (
            "expert",
            layout.expert,
            layout.shard * layout.sequence,
            "the {} ranks that share a copy of a layer",
        ),
        *(
            ("tensor", layout.tensor, each.tensor, f"the model's {{}} {each.tensor_name}")
            for each in mixers
        ),
        (
            "tensor",
            layout.tensor,
            math.gcd(model.hidden_dim, model.shared_width),
            "the feed-forwards' widths (multiples of {})",
        ),
        *(
            (
                "context",
                layout.context,
                each.context // layout.tensor,
                f"the {{}} {each.context_name} on each rank",
            )
            for each in mixers
        ),
        *(("context", layout.context, n, f"{key} = {{}}") for key, n in seq_lens.items()),
        *(
            ("tensor", layout.tensor, n // layout.context, f"the {{}} tokens of {key} on each rank")
            for key, n in seq_lens.items()
        ),
    ]
    for kind, degree, number, what in must_divide:
        if number % degree:
            yield f"parallelism.{KEYS[kind]} = {degree} does not divide {what.format(number)}."
    if layout.stages > model.n_layers:
        yield (
            f"parallelism.pipeline_parallel_degree = {layout.pipeline} makes {layout.stages} "
            f"stages, and the model has {model.n_layers} layers."
        )


def plan_batching(config: Config, layout: Layout) -> Batching:
    """Split a step's rows. The local batch shrinks if that is the only way to keep their number."""
    training, rows = config.training, config.training.global_batch_size
    if rows == -1:
        rows = training.local_batch_size * layout.data
    if config.debug.layout_invariant:
        return _with_fixed_microbatch(config, layout, rows)
    if rows % layout.data:
        raise UserError(
            f"training.global_batch_size = {rows} cannot be split over {layout.data} data-parallel "
            f"ranks. Use {one_of(divisors(rows)[-8:])} ranks, or a multiple of {layout.data} rows."
        )
    each = rows // layout.data
    local = max(n for n in divisors(each) if n <= training.local_batch_size)
    if layout.pipeline == 1:
        return Batching(rows, local, each // local)
    microbatch = config.parallelism.pipeline_parallel_microbatch_size
    count, rest = divmod(local, microbatch)
    if rest or not _fills_pipeline(count, layout):
        raise UserError(
            f"a local batch of {local} rows cannot fill {layout.pipeline} pipeline ranks with "
            f"parallelism.pipeline_parallel_microbatch_size = {microbatch}. Make "
            "training.local_batch_size, and the step's rows per rank, a multiple of "
            f"{microbatch * layout.pipeline}."
        )
    return Batching(rows, microbatch, each // microbatch, count)


def _fills_pipeline(microbatches: int, layout: Layout) -> bool:
    if microbatches < layout.pipeline:
        return False
    return layout.stages == layout.pipeline or microbatches % (microbatches // layout.pipeline) == 0


def _with_fixed_microbatch(config: Config, layout: Layout, rows: int) -> Batching:
    """The microbatch decides the arithmetic, so it never shrinks to fit."""
    key, size = "training.local_batch_size", config.training.local_batch_size
    if (
        layout.pipeline > 1
        and (own := config.parallelism.pipeline_parallel_microbatch_size) != size
    ):
        key, size = "parallelism.pipeline_parallel_microbatch_size", own
    count, rest = divmod(rows, size)
    fixed = f"debug.layout_invariant keeps the microbatch at {key} = {size}"
    if rest:
        raise UserError(
            f"{fixed}, which does not divide training.global_batch_size = {rows}. Change one of them."
        )
    each, rest = divmod(count, layout.data)
    rounds = [n for n in divisors(each) if _fills_pipeline(n, layout)] if each else []
    if rest or not rounds:
        raise UserError(f"{fixed}, and {_ways_to_split(count, size, layout)}")
    return Batching(rows, size, each, rounds[-1] if layout.pipeline > 1 else 1)


def _ways_to_split(microbatches: int, size: int, layout: Layout) -> str:
    """Say that the layout cannot split the step's microbatches, and which numbers of ranks can."""
    holders = f"{layout.data} data-parallel ranks"
    if layout.pipeline > 1:
        holders = f"{layout.data} pipeline(s) of {layout.pipeline} ranks"
    working = [
        data * layout.pipeline * layout.sequence
        for data in divisors(microbatches)
        if microbatches // data >= layout.pipeline
        and data % layout.replicate == 0
        and data // layout.replicate * layout.sequence % layout.expert == 0
    ]
    other_ranks = f", or use {one_of(working[-8:])} rank(s)" if working else ""
    return (
        f"the step's {microbatches} microbatch(es) cannot be split over {holders}. Make "
        f"training.global_batch_size a multiple of {size * layout.data * layout.pipeline}{other_ranks}."
    )
