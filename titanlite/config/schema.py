"""Every config key, with its type, default and help. docs/config.md is generated from this file.

Keys and defaults are torchtitan's wherever it has them.
"""

import functools
import os
import re
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    create_model,
    model_validator,
)

from titanlite import plugins
from titanlite.errors import UserError

Fraction = Annotated[float, Field(ge=0, le=1)]
BelowOne = Annotated[float, Field(ge=0, lt=1)]
PositiveOrAuto = Annotated[int, Field(ge=-1)]
RowLength = Annotated[int, Field(gt=0, le=2**27)]
_Whole = BeforeValidator(lambda v: int(v) if isinstance(v, float) and v.is_integer() else v)
Tokens = Annotated[int, Field(gt=0, le=10**21), _Whole]
Seconds = Annotated[int, Field(gt=0, le=10**9)]
Converter = Literal[
    "quantize.linear.float8",
    "quantize.linear.mx",
    "quantize.grouped_mm.float8",
    "quantize.grouped_mm.mx",
    "float8",
    "mx",
]
Precision = Literal["bfloat16", "float32"]
Names = Annotated[
    list[str], Field(min_length=1), BeforeValidator(lambda v: [v] if isinstance(v, str) else v)
]


class Section(BaseModel):
    """A table of the config. Its fields are checked strictly, and their docstrings are their help."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", strict=True, allow_inf_nan=False, use_attribute_docstrings=True
    )

    @classmethod
    def of(cls, config: "Config") -> Self:
        """Return this section of a job's config."""
        for _, section in config:
            if isinstance(section, cls):
                return section
        raise UserError(f"{cls.__name__} is not a config section. Call register_section with it.")


class JobConfig(Section):
    dump_folder: str = "./outputs"
    """The run folder: config, metrics and checkpoints."""
    description: str = "default job"
    """Shown at start-up and kept in the run's records."""
    print_config: bool = False
    """Print the resolved config at start-up."""
    save_config_file: str | None = None
    """Also write the resolved config as JSON to this file in the run folder."""
    time_limit_minutes: PositiveFloat | None = None
    """Save and exit after the first step that starts this long after the launch."""
    stop_step: PositiveInt | None = None
    """Save and exit after this step. The schedule stays that of the whole run."""
    sample_prompt: str | None = None
    """When the run is complete, print the last checkpoint's continuation of this text."""
    plugins: list[str] = []
    """Modules or .py files that every rank imports first. Each --plugin adds one."""


AUTO_FAMILY = "auto"


def names_a_model(flavor: object) -> bool:
    """Whether a flavor looks like a Hugging Face folder, config.json or Hub name."""
    if not isinstance(flavor, str):
        return False
    return "/" in flavor or os.path.isfile(flavor) or os.path.isfile(f"{flavor}/config.json")


class Model(Section):
    name: str = "llama3"
    """The model family. If it is left out and the flavor is a Hugging Face model, it is "auto": that
    model's model_type picks the family."""
    flavor: str = "debugmodel"
    """A preset's name, or the path of a Hugging Face folder or config.json, or a Hub name."""
    args: dict[str, Any] = {}
    """Overrides of the flavor's keys, such as n_layers. See docs/models.md."""
    hf_assets_path: str = "./tests/assets/tokenizer"
    """The tokenizer: a folder, a tokenizer.json, a tiktoken model file or encoding name, a Hub
    model's name, or "bytes"."""
    converters: list[Converter] = []
    """What to compute in 8 bits: quantize.linear.float8, quantize.linear.mx,
    quantize.grouped_mm.float8 or quantize.grouped_mm.mx."""
    print_after_conversion: bool = False
    """Print the model's modules at start-up."""

    @model_validator(mode="before")
    @classmethod
    def _leave_the_family_open(cls, given: Any) -> Any:
        if isinstance(given, dict) and names_a_model(given.get("flavor")):
            return {"name": AUTO_FAMILY} | given
        return given


class Moe(Section):
    bias_update_rate: NonNegativeFloat | None = None
    """How far the balancing bias moves each step. 0 is off; unset takes the flavor's."""
    aux_loss_coeff: NonNegativeFloat | None = None
    """Weight of the balancing loss. 0 is off; unset takes the flavor's."""
    aux_loss_scope: Literal["sequence", "global_batch"] = "sequence"
    """Whose load that loss evens out: each row's, or the whole batch's, which lets experts
    specialise. The batch's load is that of the step before."""
    z_loss_coeff: NonNegativeFloat = 0.0
    """Weight of the router's z-loss. 0 is off."""


class Group(Section):
    match: Names
    lr_scale: NonNegativeFloat = 1.0
    weight_decay: NonNegativeFloat | None = None


class OptimizerConfig(Section):
    name: Annotated[str, AfterValidator(plugins.OPTIMIZERS.spelling)] = "AdamW"
    """AdamW, which applies the weight decay to the weights; Adam, which adds it to the gradient;
    Muon, for the matrices, with AdamW on the rest at the same rate; or a plug-in's."""
    lr: NonNegativeFloat = 8e-4
    """The peak learning rate."""
    beta1: BelowOne = 0.9
    """Decay of the gradient's running mean."""
    beta2: BelowOne = 0.95
    """Decay of the squared gradient's running mean."""
    eps: PositiveFloat = 1e-8
    """Added to the update's denominator."""
    weight_decay: NonNegativeFloat = 0.1
    """Applied to every parameter, as in torchtitan, unless its group sets another."""
    groups: list[Group] = []
    """Each entry has `match`, a list of roles or patterns of names, and an `lr_scale` (0 freezes)
    or a `weight_decay`. A parameter takes the first entry that matches it."""
    momentum: Annotated[float, Field(gt=0, lt=1)] = 0.95
    """Decay of Muon's running mean."""
    moment_dtype: Precision = "float32"
    """With bfloat16, the running means take half the memory. They are rounded at random, by numbers
    that depend only on the seed, the step and the element."""
    qk_clip: PositiveFloat | None = None
    """After each update, shrink the query and key weights of each head whose attention logits passed
    this. Kimi-K2 used 100. Unset is off."""
    implementation: Literal["fused", "foreach", "for-loop"] = "fused"
    """Which of PyTorch's kernels runs the update. With fused, kernels.update may take a part."""


class LrScheduler(Section):
    name: Annotated[str, AfterValidator(plugins.SCHEDULES.spelling)] = "warmup_stable_decay"
    """The schedule that the keys below describe, or a plug-in's."""
    warmup_steps: NonNegativeInt = 200
    """Steps of linear warm-up."""
    warmup_tokens: Tokens | None = None
    """The same length in tokens, in place of warmup_steps."""
    total_steps: PositiveInt | None = None
    """The schedule's length. Unset means training.steps."""
    decay_ratio: Fraction | None = None
    """The share of the schedule that decays. Unset decays from the end of the warm-up."""
    decay_tokens: Tokens | None = None
    """In place of decay_ratio: the schedule's last tokens, over which it decays."""
    decay_type: Literal["linear", "sqrt", "cosine"] = "linear"
    """The shape of the decay."""
    min_lr_factor: Fraction = 0.0
    """The rate that the decay ends at, as a share of the peak."""


InputFormat = Literal["text", "jsonl", "csv", "tsv", "raw_tsv", "by_name"]
TokenDtype = Literal["uint8", "uint16", "uint32", "uint64"]
ExampleFields = Annotated[Names, Field(max_length=2)]


def _as_range(given: Any) -> Any:
    """A flag's text has been made a list of one."""
    (only,) = given if isinstance(given, list) and len(given) == 1 else [given]
    if isinstance(only, str) and (found := re.fullmatch(r"(\d{1,19}) ?- ?(\d{1,19})", only)):
        return [int(found[1]), int(found[2])]
    return [only, only] if isinstance(only, int) else given


RowNumber = Annotated[int, Field(ge=0, le=10**18)]
RowRange = Annotated[
    list[RowNumber],
    Field(min_length=2, max_length=2),
    BeforeValidator(_as_range),
]


class Source(Section):
    name: str | None = None
    dataset: str | None = None
    dataset_path: str | None = None
    weight: NonNegativeFloat = 1.0
    text_field: str | None = None
    input_format: InputFormat | None = None
    token_dtype: TokenDtype | None = None
    example_fields: ExampleFields | None = None


class PhaseConfig(Section):
    start_step: PositiveInt | None = None
    start_tokens: Tokens | None = None
    global_batch_size: PositiveInt | None = None
    local_batch_size: PositiveInt | None = None
    seq_len: RowLength | None = None
    weights: list[NonNegativeFloat] | None = None


class Training(Section):
    dataset: str = "c4_test"
    """A named corpus: "python_stdlib", "c4", a Hub dataset as owner/name[:subset[:split]], or a
    plug-in's source of rows."""
    dataset_path: str | None = None
    """Text files, a folder, a glob, prepared shards or token files, read in place of `dataset`."""
    sources: list[Source] = []
    """A weighted mix, in place of both. Each entry has a `dataset` or a `dataset_path`, a `weight`,
    and optionally a `name` for the metrics and its own `text_field`,
    `input_format`, `token_dtype` and `example_fields`."""
    phases: list[PhaseConfig] = []
    """Changes during the run. Each entry has a `start_step` or `start_tokens`, and any of
    `global_batch_size`, `local_batch_size`, `seq_len` and `weights`, which has a number for each
    source. What it leaves out stays as it was."""
    text_field: str = "text"
    """The field of a JSON record, or the column of a table, that holds the text."""
    example_fields: ExampleFields | None = None
    """Train on answers alone: the field with chat messages, or those with the prompt and the
    completion. Unset, they are "messages", or "prompt" and "completion", in records with no text."""
    pack_examples: bool | None = None
    """Put several such examples in a row. Unset, they are packed if the model masks documents."""
    input_format: InputFormat | None = None
    """How files of text are read. Unset, each file's content and name decide."""
    token_dtype: TokenDtype | None = None
    """The ids' type in token files that do not record it. Unset is uint16 for a tokenizer of up to
    65,536 tokens, and otherwise uint32."""
    skip_bad_lines: bool = False
    """Skip and count records that cannot be read, instead of stopping."""
    holdout: BelowOne = 0.0
    """The share at the end of each source that is never trained on, for validation. For a Hub
    dataset, a share of its first file."""
    data_cache: str | None = None
    """Where tokenized text is kept. Unset is ~/.cache/titanlite."""
    local_batch_size: PositiveInt = 8
    """Rows in one forward pass on one rank."""
    global_batch_size: PositiveOrAuto = -1
    """Rows in one step, reached by accumulation. -1 is one local batch per data-parallel rank."""
    seq_len: RowLength = 2048
    """Tokens in a row."""
    steps: Annotated[int, Field(gt=0, le=10**15)] = 10000
    """The step to train up to."""
    tokens: Tokens | None = None
    """In place of steps: train up to the step that reaches this many tokens."""
    max_norm: PositiveFloat = 1.0
    """Gradients are clipped to this global norm."""
    z_loss_coeff: NonNegativeFloat = 0.0
    """Weight of the z-loss on the output logits: their squared log-sum-exp. 0 is off."""
    mtp_loss_coeff: NonNegativeFloat = 0.3
    """Weight of the mean loss of model.args.mtp_layers. With 0 it is only logged, and those layers
    are frozen."""
    skip_rows: list[RowRange] | None = None
    """Rows to pass over, as `titanlite rows` numbers them. Each entry is a number, "first-last" or
    [first, last]. A run keeps those that it has been given, and [] clears those that it has not reached."""
    spike_factor: Annotated[float, Field(gt=1)] | None = None
    """Skip a step whose gradient norm is over this many times the recent median. Unset is off."""
    spike_window: PositiveInt = 100
    """The steps that make that median. Judging starts when half of them have been taken."""
    max_skipped_steps: PositiveInt = 5
    """Stop the run after this many skipped steps in a row."""
    dtype: Precision = "float32"
    """The dtype of weights, gradients and optimizer state."""
    mixed_precision_param: Precision | None = None
    """The dtype of matmuls and activations. Unset is bfloat16 on a GPU and float32 on a CPU."""
    enable_cpu_offload: bool = False
    """Keep weights, gradients and optimizer state in host memory."""
    workspace_mib: PositiveFloat | None = None
    """The size of one block of work in the experts and the loss. Unset is 32 on a CPU, and on a GPU
    1024 for the loss and 3072 for the experts. It changes at most the order of additions."""
    gc_freq: PositiveInt = 50
    """Python's garbage collector runs every this many steps, on all ranks at once."""
    extra_losses: list[Annotated[str, AfterValidator(plugins.LOSSES.spelling)]] = []
    """Plug-ins' loss terms to minimise as well."""
    callbacks: list[Annotated[str, AfterValidator(plugins.CALLBACKS.spelling)]] = []
    """Plug-ins' callbacks, in the order in which they are called."""


class Parallelism(Section):
    data_parallel_replicate_degree: PositiveInt = 1
    """How many copies of the sharded model there are (HSDP)."""
    data_parallel_shard_degree: PositiveOrAuto = -1
    """How many ranks FSDP shards each copy over. -1 takes the ranks that are left."""
    fsdp_reshard_after_forward: Literal["default", "always", "never"] = "default"
    """With "never", gathered weights stay until the step's last backward: one all-gather, and more
    memory. That is also what "default" means in a pipeline, and under gradient accumulation on a
    GPU that has room. The bfloat16 copies of weights that one rank holds whole then stay until
    their backward, as they do by default if a step has one microbatch."""
    tensor_parallel_degree: PositiveInt = 1
    """How many ranks share each attention's heads and each feed-forward's width."""
    context_parallel_degree: PositiveInt = 1
    """How many ranks share each row's tokens."""
    pipeline_parallel_degree: PositiveInt = 1
    """How many ranks share the layers."""
    pipeline_parallel_schedule: str = "1F1B"
    """1F1B, or Interleaved1F1B, in which each rank has several stages."""
    pipeline_parallel_microbatch_size: PositiveInt = 1
    """Rows in one of the microbatches that a pipeline cuts the local batch into. Under
    debug.layout_invariant with a training.global_batch_size, the default is the whole local batch."""
    pipeline_parallel_layers_per_stage: PositiveInt | None = None
    """Sets the number of interleaved stages. Unset gives each rank two."""
    expert_parallel_degree: PositiveInt = 1
    """How many of the sharding ranks each layer's experts are split over."""
    expert_dispatch: Literal["static", "exact"] = "static"
    """Static sizes its buffers by the earlier steps' loads, and replays a step that overflows them.
    Exact reads the sizes on the host once a layer. Neither drops a token."""
    expert_capacity_factor: PositiveFloat = 1.5
    """The room in the first steps' buffers, as a multiple of what even routing needs. Memory is set
    aside for this mean load, or for 1.5 if that is more. Layers with more run slower."""
    ranks_per_node: PositiveInt | None = None
    """How many neighbouring ranks share fast links. A token crosses to such a node once. Unset, it
    is what the launcher says, or 1 in deterministic mode."""


class ActivationCheckpoint(Section):
    mode: Literal["none", "full", "selective"] = "selective"
    """What backward recomputes: nothing, every block, or what selective_ac_option says."""
    selective_ac_option: str = "2"
    """A number n recomputes every n-th block. "experts" recomputes only the routed experts, or a
    dense block's feed-forward. "op" recomputes all but attention and what other ranks sent."""


class Float8Linear(Section):
    recipe_name: Literal["tensorwise", "rowwise", "rowwise_with_gw_hp"] = "tensorwise"
    """One scale for a tensor, or for each row. The last keeps the weight's gradient unquantised."""
    filter_fqns: list[str] = []
    """Leave the modules whose names contain one of these."""


class MxLinear(Section):
    recipe_name: Literal["mxfp8_cublas", "mxfp8_cublas_rceil", "mxfp8"] = "mxfp8_cublas"
    """torchtitan's names for MXFP8. Here all of them round the scales up."""
    filter_fqns: list[str] = ["output"]
    """Leave the modules whose names contain one of these."""


class Float8Experts(Section):
    recipe_name: Literal["tensorwise", "rowwise"] = "rowwise"
    """One scale for a tensor (in the weights, for each expert), or for each row."""
    fqns: list[str] = []
    """Convert only the experts whose names contain one of these. Empty is all."""


class MxExperts(Section):
    recipe_name: Literal["mxfp8"] = "mxfp8"
    """The only recipe."""
    fqns: list[str] = []
    """Convert only the experts whose names contain one of these. Empty is all."""


class QuantizeLinear(Section):
    float8: Float8Linear = Float8Linear()
    mx: MxLinear = MxLinear()


class QuantizeExperts(Section):
    float8: Float8Experts = Float8Experts()
    mx: MxExperts = MxExperts()


class Quantize(Section):
    emulate: bool = False
    """Multiply the quantised values in high precision, on any card. A CPU always does."""
    linear: QuantizeLinear = QuantizeLinear()
    grouped_mm: QuantizeExperts = QuantizeExperts()


class Lora(Section):
    rank: NonNegativeInt = 0
    """Freeze the model at checkpoint.initial_load_path and train adapters of this rank. 0 is off."""
    alpha: PositiveFloat | None = None
    """An adapter is scaled by alpha / rank. Unset is the rank."""
    targets: list[str] = []
    """Parts of module names, such as wq, attention, feed_forward or experts. Empty is all of those."""


class KernelsConfig(Section):
    attention: Literal["auto", "cudnn", "triton", "flash", "flash3", "flash4", "matmul"] = "auto"
    """On Hopper and Blackwell, auto times those that apply, once for layers with a window or with
    documents and once for the rest. Elsewhere, and in deterministic mode, it is flash, which is
    FlashAttention-2. Matmul is plain PyTorch, and slow. It is auto in fp32 on a GPU."""
    delta_rule: Literal["auto", "fla", "torch"] = "auto"
    """What runs Gated DeltaNet. Auto is flash-linear-attention's kernels in bf16 on a GPU, if they
    are installed and the job is not deterministic. Torch is the chunked form in plain PyTorch."""
    experts: Literal["auto", "grouped_triton", "grouped_mm", "triton", "reference"] = "auto"
    """What runs the experts. grouped_triton puts Triton kernels around PyTorch's grouped_mm, and
    in bf16 on Hopper and Blackwell auto times it against triton. Auto is triton on other GPUs, and
    grouped_mm on a CPU. The reference runs every expert on every token."""
    loss: Literal["auto", "torch", "triton", "reference"] = "auto"
    """What turns logits into their gradient. Auto is triton on a GPU, unless the loss is compiled.
    The reference keeps all logits in fp32."""
    update: Literal["auto", "torch", "triton"] = "auto"
    """What runs Adam on the weights that one rank holds whole. Triton reads their gradients in
    bf16, and is auto on a GPU wherever it applies. Torch has them cast to fp32 first. Under
    debug.layout_invariant it is what adds up the gradients, and it rounds moments to bfloat16. Both
    give the same bits there."""


class Compile(Section):
    enable: bool | None = None
    """Use torch.compile. Unset, a GPU job is compiled if it can be, and a resumed run goes on as it
    was."""
    components: list[Literal["model", "loss"]] = ["model", "loss"]
    """What to compile: "model" is each block."""
    backend: str = "inductor"
    """torch.compile's backend."""
    cuda_graphs: bool = False
    """Launch each step's forward and backward as one CUDA graph. It has not run on a real card."""


class CheckpointConfig(Section):
    enable: bool = False
    """Save checkpoints, and resume from the newest whole one."""
    folder: str = "checkpoint"
    """Where they go, in the run folder."""
    interval: PositiveInt = 500
    """Steps between saves. The last step is always saved."""
    keep_latest_k: NonNegativeInt = 10
    """How many to keep. 0 keeps all."""
    keep_every: PositiveInt | None = None
    """Also save at multiples of this many steps, and at the end of each phase and of the run. Those
    are never deleted."""
    async_mode: Literal["disabled", "async", "async_with_pinned_mem"] = "disabled"
    """Copy the state to host memory, plain or pinned, and write it while training goes on."""
    enable_first_step_checkpoint: bool = False
    """Also save after step 1, to find a bad folder early."""
    last_save_model_only: bool = False
    """The last step saves only weights, in export_dtype. The run then cannot be extended."""
    last_save_in_hf: bool = False
    """Also export the last step for Hugging Face, in export_dtype, as step-N-hf."""
    export_dtype: Literal["float16", "bfloat16", "float32"] = "float32"
    """The dtype of those two."""
    load_step: PositiveOrAuto = -1
    """The step to go back to, once. -1 resumes from the newest whole one."""
    take_over: bool = False
    """Resume the checkpoints in `folder` although a run in another job.dump_folder saved them."""
    load_only: bool = False
    """Load, but never save."""
    initial_load_path: str | None = None
    """With no checkpoint to resume, start from this run folder, checkpoint (ours or torchtitan's),
    Hugging Face folder or Hub name."""
    initial_load_model_only: bool = True
    """Take only its weights. If false, also its optimizer, step and position in the data."""
    initial_load_in_hf: bool = False
    """With no initial_load_path, start from the weights at model.hf_assets_path."""
    allow_new_data: bool = False
    """Resume although the corpus, tokenizer, seed or row length has changed, from the first row."""
    allow_new_tokenizer: bool = False
    """Start from the initial weights although they learned another tokenizer than this job's."""


class NamedData(Section):
    name: Annotated[str, Field(min_length=1)]
    dataset: str | None = None
    dataset_path: str | None = None


class ValidationSet(NamedData):
    text_field: str | None = None
    input_format: InputFormat | None = None
    token_dtype: TokenDtype | None = None
    example_fields: ExampleFields | None = None


class Task(NamedData):
    prompt: str | None = None
    choice_fields: Names | None = None
    answer_field: str | None = None
    limit: PositiveInt | None = None


class Validation(Section):
    enable: bool = False
    """Measure the loss on held-out text."""
    dataset: str | None = None
    """As training.dataset, or "holdout" for the part that training.holdout keeps back. Unset is
    "holdout" if there is one, and otherwise "c4_validation", unless there are sets or tasks."""
    dataset_path: str | None = None
    """As training.dataset_path."""
    input_format: InputFormat | None = None
    """As training.input_format, which does not apply here."""
    example_fields: ExampleFields | None = None
    """As training.example_fields, which does not apply here."""
    sets: list[ValidationSet] = []
    """Further text, measured apart. Each entry has a `name`, a `dataset` or a `dataset_path`, and
    optionally a `text_field`, `input_format`, `token_dtype` and `example_fields`."""
    tasks: list[Task] = []
    """Multiple-choice questions. Each entry has a `name`, a `dataset` or a `dataset_path`, and
    optionally a `prompt`, `choice_fields`, an `answer_field` and a `limit` on their number."""
    local_batch_size: PositiveInt = 8
    """Rows in one forward pass on one rank."""
    seq_len: RowLength = 2048
    """Tokens in a row."""
    freq: PositiveInt = 10
    """Steps between validations. There is also one after the first step and the last."""
    steps: PositiveOrAuto = -1
    """Forward passes on each rank in one validation, or on all ranks together under
    debug.layout_invariant. -1 reads all the text. It holds for each set, and not for tasks."""


class Metrics(Section):
    log_freq: PositiveInt = 10
    """Steps between console lines and TensorBoard points. metrics.jsonl has every step."""
    layer_stats_freq: NonNegativeInt = 100
    """Steps between lines of layers.jsonl. A spike or a skipped step has one too. With 0 only they do,
    and forward passes measure no layer."""
    enable_tensorboard: bool = False
    """Write TensorBoard events."""
    save_tb_folder: str = "tb"
    """Where the events go, in the run folder."""
    save_for_all_ranks: bool = False
    """Every rank writes TensorBoard events of its own speed and memory."""
    enable_wandb: bool = False
    """Send the TensorBoard values to Weights & Biases. Needs the wandb extra."""
    disable_color_printing: bool = False
    """No colour on a terminal. A log never has any."""


class Profiling(Section):
    enable_profiling: bool = False
    """Write PyTorch profiler traces."""
    save_traces_folder: str = "profile_traces"
    """Where the traces go, in the run folder."""
    profile_freq: PositiveInt = 10
    """Steps between traces, and between memory snapshots."""
    profiler_warmup: NonNegativeInt = 3
    """Steps that the profiler warms up before each trace."""
    profiler_active: PositiveInt = 1
    """Steps in each trace."""
    enable_memory_snapshot: bool = False
    """Write CUDA allocator snapshots, also on running out of memory."""
    save_memory_snapshot_folder: str = "memory_snapshot"
    """Where the snapshots go, in the run folder."""


class Comm(Section):
    mode: Literal["default", "fake_backend"] = "default"
    """With fake_backend, torchtitan's dry run, print the job's plan instead of training."""
    init_timeout_seconds: Seconds = 300
    """How long ranks wait for each other until the first step is done. A step that compiles gets
    more."""
    train_timeout_seconds: Seconds = 100
    """How long ranks wait for each other in later steps."""


class Debug(Section):
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    """Decides the initial weights and the order of the rows."""
    deterministic: bool = False
    """Use only deterministic kernels, and record a fingerprint of each gradient."""
    layout_invariant: bool = False
    """Be deterministic, and give the same bits on any number of GPUs, under any data, expert and
    pipeline parallelism. The job runs uncompiled."""
    deterministic_warn_only: bool = False
    """Warn, not stop, at an operator that has no deterministic kernel."""
    moe_force_load_balance: bool = False
    """Deal tokens to experts in turn, ignoring the router. For measuring speed only."""


class Config(Section):
    """A whole job. Build one with `titanlite.load_config`."""

    job: JobConfig = JobConfig()
    model: Model = Model()
    moe: Moe = Moe()
    optimizer: OptimizerConfig = OptimizerConfig()
    lr_scheduler: LrScheduler = LrScheduler()
    training: Training = Training()
    parallelism: Parallelism = Parallelism()
    activation_checkpoint: ActivationCheckpoint = ActivationCheckpoint()
    quantize: Quantize = Quantize()
    lora: Lora = Lora()
    kernels: KernelsConfig = KernelsConfig()
    compile: Compile = Compile()
    checkpoint: CheckpointConfig = CheckpointConfig()
    validation: Validation = Validation()
    metrics: Metrics = Metrics()
    profiling: Profiling = Profiling()
    comm: Comm = Comm()
    debug: Debug = Debug()

    @model_validator(mode="before")
    @classmethod
    def _with_what_layout_invariance_implies(cls, tables: Any) -> Any:
        debug = tables.get("debug") if isinstance(tables, dict) else None
        if not (isinstance(debug, dict) and debug.get("layout_invariant") is True):
            return tables
        training, parallelism = tables.get("training", {}), tables.get("parallelism", {})
        rows = training.get("local_batch_size", Training().local_batch_size)
        # With no global batch, the local one is all that a pipeline has to cut up.
        has_pipeline = parallelism.get("pipeline_parallel_degree", 1) != 1
        must_be_cut = has_pipeline and training.get("global_batch_size", -1) == -1
        if type(rows) is int and rows > 0 and not must_be_cut:
            parallelism = {"pipeline_parallel_microbatch_size": rows} | parallelism
        return tables | {"debug": debug | {"deterministic": True}, "parallelism": parallelism}


def config_class() -> type[Config]:
    """Return `Config`, with the sections that plug-ins have registered so far."""
    return _with_sections(tuple(plugins.SECTIONS.items()))


@functools.cache
def _with_sections(sections: tuple[tuple[str, type[Section]], ...]) -> type[Config]:
    fields: dict[str, Any] = {name: (section, section()) for name, section in sections}
    return create_model("Config", __base__=Config, **fields) if sections else Config
