"""Checks that span several keys: combinations that conflict, and keys that do nothing."""

import re
from collections.abc import Container, Iterator, Sequence

from titanlite import plugins
from titanlite.config import keys
from titanlite.config.schema import Config, Training
from titanlite.errors import UserError, refuse_address, refuse_unknown_home

CONVERTERS = [
    f"quantize.{part}.{kind}" for part in ("linear", "grouped_mm") for kind in ("float8", "mx")
]
IN_TOKENS = {
    "training.steps": "training.tokens",
    "lr_scheduler.warmup_steps": "lr_scheduler.warmup_tokens",
    "lr_scheduler.decay_ratio": "lr_scheduler.decay_tokens",
}
"""Each length, and the key that gives it in tokens instead."""
ADAMS = ("AdamW", "Adam")
PATHS = [
    *("job.dump_folder", "job.save_config_file", "model.flavor", "model.hf_assets_path"),
    *("training.dataset", "training.dataset_path", "training.data_cache"),
    *("validation.dataset", "validation.dataset_path"),
    *("checkpoint.folder", "checkpoint.initial_load_path", "metrics.save_tb_folder"),
    *("profiling.save_traces_folder", "profiling.save_memory_snapshot_folder"),
]
FROM_HOME = [
    *("job.dump_folder", "model.flavor", "model.hf_assets_path", "training.data_cache"),
    *("checkpoint.folder", "checkpoint.initial_load_path"),
]
ATTENTION_ARGS = (
    "n_kv_heads",
    "attention_",
    "qk_",
    "rope_",
    "sinks",
    "kv_lora_rank",
    "q_lora_rank",
)
EXPERT_ARGS = [
    f"model.args.{prefix}"
    for prefix in ("top_k", "moe_", "score_func", "route_", "swiglu_limit", "scale_expert_")
] + [f"model.args.num_{name}" for name in ("shared_experts", "expert_groups", "limited_groups")]


def conflicts(config: Config) -> Iterator[str]:
    flat = keys.flatten(config.model_dump())
    for key in (
        "training.global_batch_size",
        "parallelism.data_parallel_shard_degree",
        "validation.steps",
    ):
        if flat[key] == 0:
            yield f"{key} = 0: it should be positive, or -1 to have it worked out."
    for key, value in flat.items():
        is_ours = key.partition(".")[0] in Config.model_fields
        if isinstance(value, str) and re.search(r"[\ud800-\udfff]", value):
            yield f"{key} is not UTF-8, so the run could not record it. Use another name."
        if isinstance(value, str) and "\0" in value and key in PATHS:
            yield f"{key} has a null character, which no path can hold. Remove it."
        if value == "" and is_ours and key != "job.description":
            yield f"{key} is empty. Give it a value, or remove it."
    paths = [(key, flat[key]) for key in PATHS]
    paths += [("training.sources", source.dataset_path) for source in config.training.sources]
    for key in ("sets", "tasks"):
        paths += [(f"validation.{key}", s.dataset_path) for s in getattr(config.validation, key)]
    for key, path in paths:
        try:
            refuse_address(key, path or "")
            if key in FROM_HOME:
                refuse_unknown_home(key, path or "")
        except UserError as error:
            yield str(error)
    for key in ("training.extra_losses", "training.callbacks"):
        if len(set(flat[key])) < len(flat[key]):
            yield f"{key} has a name twice. Remove one."
    training, validation = config.training, config.validation
    if training.sources and training.dataset_path:
        yield "training.sources and training.dataset_path both name the data. Remove one."
    if any(not source.dataset and not source.dataset_path for source in training.sources):
        yield "each entry of training.sources needs a dataset or a dataset_path."
    if training.sources and not any(source.weight for source in training.sources):
        yield "every weight in training.sources is 0. Raise one."
    yield from _problems_of_phases(training)
    named = [*validation.sets, *validation.tasks]
    if any(not each.dataset and not each.dataset_path for each in named):
        yield "each entry of validation.sets and validation.tasks needs a dataset or a dataset_path."
    names = [each.name for each in named] + [each.name or "" for each in training.sources]
    if twice := [name for name in names if name and names.count(name) > 1]:
        yield f"two sources, validation sets or tasks are named {twice[0]!r}. Rename one."
    for first, last in training.skip_rows or ():
        if first > last:
            yield f"training.skip_rows has [{first}, {last}]. Put the lower number first."
    for key, in_tokens in IN_TOKENS.items():
        if flat[in_tokens] and flat[key] != keys.defaults()[key]:
            yield f"{key} and {in_tokens} give the same length. Remove one."
    held_out = validation.enable and validation.dataset == "holdout" and not validation.dataset_path
    if held_out and not training.holdout:
        yield 'validation.dataset = "holdout" needs training.holdout. Set that to 0.01, say.'
    option = config.activation_checkpoint.selective_ac_option
    if option not in ("op", "experts") and not (option.isdecimal() and int(option) > 0):
        yield (
            f'activation_checkpoint.selective_ac_option = "{option}": it should be "op", "experts" '
            "or a positive number."
        )
    if config.training.dtype == "bfloat16" and config.training.mixed_precision_param == "float32":
        yield (
            'training.dtype = "bfloat16" cannot compute in training.mixed_precision_param = '
            '"float32". Remove one of them.'
        )
    if config.training.dtype == config.optimizer.moment_dtype == "bfloat16":
        yield (
            'optimizer.moment_dtype = "bfloat16" is for float32 weights. Under training.dtype = '
            '"bfloat16" the moments are that narrow already, so remove one of them.'
        )
    if config.optimizer.qk_clip and config.lora.rank:
        yield "optimizer.qk_clip changes weights that lora.rank freezes. Remove one of them."
    converters = set(config.model.converters)
    for part in ("linear", "grouped_mm"):
        if all({kind, f"quantize.{part}.{kind}"} & converters for kind in ("float8", "mx")):
            yield f"model.converters has both float8 and mx for quantize.{part}. Remove one."
    if config.debug.layout_invariant:
        yield from _obstacles_to_invariance(config)
    profiling = config.profiling
    cycle = profiling.profiler_warmup + profiling.profiler_active
    if profiling.enable_profiling and profiling.profile_freq < cycle:
        yield (
            f"profiling.profile_freq = {profiling.profile_freq} is less than profiler_warmup + "
            f"profiler_active. Make it at least {cycle}."
        )


def _problems_of_phases(training: Training) -> Iterator[str]:
    sources = len(training.sources) or 1
    for number, phase in enumerate(training.phases, 1):
        entry = f"entry {number} of training.phases"
        if (phase.start_step is None) == (phase.start_tokens is None):
            yield f"{entry} needs either a start_step or start_tokens."
        if phase.weights is not None and len(phase.weights) != sources:
            yield (
                f"{entry} has {len(phase.weights)} weight(s), and there are {sources} source(s). "
                "Give one for each of training.sources, which may be 0."
            )
        elif phase.weights and not any(phase.weights):
            yield f"every weight in {entry} is 0. Raise one."


def _obstacles_to_invariance(config: Config) -> Iterator[str]:
    cannot = "debug.layout_invariant cannot hold with"
    if config.debug.deterministic_warn_only:
        yield f"{cannot} debug.deterministic_warn_only, which lets sums take any order. Remove it."
    if config.kernels.experts == "reference":
        yield (
            f'{cannot} kernels.experts = "reference", whose sums run over all rows on a rank. Set '
            'it to "auto".'
        )
    converters, experts = config.model.converters, config.quantize.grouped_mm.float8
    in_float8 = "quantize.grouped_mm.float8" in converters or (
        "float8" in converters and experts.fqns
    )
    if in_float8 and experts.recipe_name == "tensorwise":
        yield (
            f'{cannot} quantize.grouped_mm.float8.recipe_name = "tensorwise", whose scale is shared '
            'by the experts of a rank. Set it to "rowwise".'
        )


def idle_keys(
    config: Config,
    layers: int,
    moe_layers: int,
    mtp_layers: int,
    ops: Container[str],
    on_gpu: bool,
    ranks: int,
) -> list[str]:
    """Name the keys that were changed from their defaults and do nothing in this job, and why."""
    profiling, checkpoint, has_experts = config.profiling, config.checkpoint, moe_layers > 0
    option = config.activation_checkpoint.selective_ac_option
    save_keys = ["job.sample_prompt"]
    for name in ("interval", "keep_", "async_", "enable_first", "last_", "export_"):
        save_keys.append(f"checkpoint.{name}")
    if not checkpoint.enable:
        save_keys += ["checkpoint.folder", "checkpoint.load_only"]
    profiler_keys = ["profiling.save_traces_folder", "profiling.profiler_"]
    if not profiling.enable_memory_snapshot:
        profiler_keys.append("profiling.profile_freq")
    # Each reason has whether it applies, and the prefixes of the keys that then do nothing.
    reasons = {
        "the model has no experts": (
            not has_experts,
            ["moe.", "kernels.experts", "parallelism.expert_", "debug.moe_", *EXPERT_ARGS],
        ),
        "the model has no dense layer": (moe_layers == layers, ["model.args.hidden_dim"]),
        "the model has no Gated DeltaNet": ("delta_rule" not in ops, ["kernels.delta_rule"]),
        "the model has no attention": (
            "attention" not in ops and "masked_attention" not in ops,
            ["kernels.attention", *(f"model.args.{key}" for key in ATTENTION_ARGS)],
        ),
        "model.args.mtp_layers is 0": (not mtp_layers, ["training.mtp_loss_coeff"]),
        "moe.aux_loss_coeff is 0": (
            has_experts and config.moe.aux_loss_coeff == 0,
            ["moe.aux_loss_scope"],
        ),
        "there is no GPU": (
            not on_gpu,
            [
                "training.enable_cpu_offload",
                "profiling.enable_memory_snapshot",
                "profiling.save_memory_snapshot_folder",
            ],
        ),
        "there is one rank": (
            ranks == 1,
            ["comm.init", "comm.train", "metrics.save_for_all_ranks"],
        ),
        "activation_checkpoint.mode is not selective": (
            config.activation_checkpoint.mode != "selective",
            ["activation_checkpoint.selective_ac_option"],
        ),
        "the model has fewer layers": (
            option.isdecimal() and int(option) > layers,
            ["activation_checkpoint.selective_ac_option"],
        ),
        "debug.deterministic is off": (
            not config.debug.deterministic,
            ["debug.deterministic_warn_only"],
        ),
        "checkpoints are not saved": (not checkpoint.enable or checkpoint.load_only, save_keys),
        "the last save is a full one": (
            checkpoint.enable
            and not checkpoint.last_save_model_only
            and not checkpoint.last_save_in_hf,
            ["checkpoint.export_dtype"],
        ),
        "there is no initial load": (
            not checkpoint.initial_load_path and not checkpoint.initial_load_in_hf,
            ["checkpoint.initial_load_model_only", "checkpoint.allow_new_tokenizer"],
        ),
        "the optimizer is not Muon": (config.optimizer.name in ADAMS, ["optimizer.momentum"]),
        "training.spike_factor is unset": (
            not config.training.spike_factor,
            ["training.spike_window"],
        ),
        "experts are not split": (
            has_experts and config.parallelism.expert_parallel_degree == 1,
            ["parallelism.expert_", "parallelism.ranks_per_node"],
        ),
        "dispatch is exact": (
            config.parallelism.expert_dispatch == "exact" and config.debug.layout_invariant,
            ["parallelism.expert_capacity_factor"],
        ),
        "debug.layout_invariant has a dispatch of its own": (
            config.debug.layout_invariant,
            ["parallelism.ranks_per_node"],
        ),
        "compile.enable is off": (
            not config.compile.enable,
            ["compile.components", "compile.backend"],
        ),
        "there is no pipeline": (
            config.parallelism.pipeline_parallel_degree == 1,
            ["parallelism.pipeline_"],
        ),
        "the schedule is 1F1B": (
            config.parallelism.pipeline_parallel_schedule.lower() == "1f1b",
            ["parallelism.pipeline_parallel_layers_per_stage"],
        ),
        "lora.rank is 0": (not config.lora.rank, ["lora."]),
        "model.converters does not name it": (True, _idle_quantize_keys(config.model.converters)),
        "validation is off": (not config.validation.enable, ["validation."]),
        "TensorBoard is off": (not config.metrics.enable_tensorboard, ["metrics.save_"]),
        "the profiler is off": (not profiling.enable_profiling, profiler_keys),
        "the run ends before profiling.profile_freq": (
            config.training.steps < profiling.profile_freq,
            ["profiling.enable_"],
        ),
        "training.dataset_path is read instead": (
            bool(config.training.dataset_path) and config.training.dataset != "python_stdlib",
            ["training.dataset"],
        ),
        "lr_scheduler.decay_ratio is 0": (
            config.lr_scheduler.decay_ratio == 0,
            ["lr_scheduler.decay_type", "lr_scheduler.min_lr_factor"],
        ),
        "memory snapshots are off": (
            not profiling.enable_memory_snapshot,
            ["profiling.save_memory_snapshot_folder"],
        ),
    }
    changed = _changed_keys(config)
    if config.training.dataset_path:  # It is never idle, though it starts with "training.dataset".
        changed.remove("training.dataset_path")
    notes = []
    for reason, (applies, prefixes) in reasons.items():
        if applies and (idle := [key for key in changed if key.startswith(tuple(prefixes))]):
            notes.append(f"{', '.join(idle)} ({reason})")
    return notes


def keys_of_replaced_parts(config: Config) -> list[str]:
    """Name the changed keys of the built-in optimizer and schedule, if a plug-in replaces them."""
    prefixes = []
    if config.optimizer.name in plugins.OPTIMIZERS:
        prefixes += ["optimizer.beta", "optimizer.eps", "optimizer.implementation"]
        prefixes += ["optimizer.momentum", "optimizer.moment_dtype"]
    if config.lr_scheduler.name in plugins.SCHEDULES:
        prefixes += [f"lr_scheduler.{name}" for name in ("warmup_", "total_", "decay_", "min_")]
    return [key for key in _changed_keys(config) if key.startswith(tuple(prefixes))]


def _changed_keys(config: Config) -> list[str]:
    defaults = keys.defaults()
    if config.debug.layout_invariant:
        defaults["parallelism.pipeline_parallel_microbatch_size"] = config.training.local_batch_size
    return [k for k, v in keys.flatten(config.model_dump()).items() if v != defaults.get(k)]


def _idle_quantize_keys(converters: Sequence[str]) -> list[str]:
    """Return the prefixes of the keys that these converters do not read."""
    prefixes = [] if converters else ["quantize.emulate"]
    for name in CONVERTERS:
        short_name = name.rpartition(".")[2]
        if name not in converters and short_name not in converters:
            prefixes.append(f"{name}.")
    return prefixes
