"""The flat keys that decide what a model computes. block_config.py expands them, layer by layer."""

from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from titanlite import plugins
from titanlite.config.schema import Section

_LowerCase = BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value)
Name = Annotated[str, _LowerCase]
DELTA_NET, ZERO_CENTERED = "gated_delta_net", "zero_centered_rms"
LINEAR_KEYS = (
    *("linear_key_heads", "linear_value_heads", "linear_key_dim", "linear_value_dim"),
    "conv_width",
)
PATTERN_KEYS = ("mixers", "feed_forwards", "layer_types")
SHARED_EXPERT_KEYS = ("shared_inter_dim", "shared_expert_gate")
LayerType = Annotated[Literal["full", "sliding"], _LowerCase]


class LinearSizes(NamedTuple):
    """Gated DeltaNet's sizes."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    conv_width: int


class ModelConfig(Section):
    """A list of kinds is a pattern, which repeats from layer 0 to the last layer."""

    vocab_size: PositiveInt
    """Rows of the embedding. At least the tokenizer's size."""
    dim: PositiveInt
    """Width of the residual stream."""
    n_layers: Annotated[int, Field(gt=0, le=10_000)]
    """Number of blocks."""
    mtp_layers: Annotated[int, Field(ge=0, le=100)] = 0
    """Further blocks, each like the last, that learn to predict one more token ahead."""
    hidden_dim: NonNegativeInt = 0
    """Width of a dense feed-forward."""
    norm_eps: PositiveFloat = 1e-5
    """Epsilon of the RMS norms."""
    tie_embeddings: bool = False
    """The output layer uses the embedding's weight."""

    mixers: list[Name] = Field(default=[])
    """Each layer's mixer: "attention", "gated_delta_net", or a plug-in's. Empty is attention."""
    feed_forwards: list[Name] = Field(default=[])
    """Each layer's feed-forward: "dense", "moe", or a plug-in's. Empty follows n_dense_layers."""
    norm: Name = "rms"
    """The norm before each mixer, each feed-forward and the output layer: "rms", a plug-in's, or
    "zero_centered_rms". That one scales by 1 + weight, and so then does qk_norm."""
    router: Name = "top_k"
    """The router of the layers with experts: "top_k", or a plug-in's."""
    settings: dict[str, dict[str, Any]] = Field(default={})
    """The config sections of those plug-ins' parts. The job fills this in."""

    n_heads: PositiveInt
    """Query heads."""
    n_kv_heads: PositiveInt | None = None
    """Key-value heads. Unset is n_heads."""
    head_dim: PositiveInt | None = None
    """Width of a head. Unset is dim / n_heads."""
    attention_bias: bool = False
    """The attention projections have biases."""
    attention_output_bias: bool = True
    """With attention_bias, the output projection has one too."""
    attention_gate: bool = False
    """Attention's result is multiplied by a sigmoid, which the query's projection also gives."""
    qk_norm: bool = False
    """Queries and keys are normalised."""
    qk_norm_scope: Literal["head", "all_heads"] = "head"
    """That norm is over each head, or over all of a token's heads at once."""
    sinks: bool = False
    """Each head has a learned logit that takes attention and adds nothing."""
    sliding_window: NonNegativeInt = 0
    """Tokens that a sliding layer sees. 0 is no window."""
    layer_types: list[LayerType] = Field(default=[])
    """Each layer's attention: "full" or "sliding". Empty alternates, and starts with sliding."""
    mask_documents: bool = False
    """Packed documents do not see each other, and each starts at position 0."""

    kv_lora_rank: NonNegativeInt = 0
    """Width of latent attention's key-value bottleneck."""
    q_lora_rank: NonNegativeInt = 0
    """Width of its query bottleneck. 0 is none."""
    qk_nope_head_dim: PositiveInt = 128
    """The part of a latent head's query and key that is not rotated."""
    qk_rope_head_dim: PositiveInt = 64
    """The part that is."""
    v_head_dim: PositiveInt = 128
    """Width of a latent head's value."""

    linear_key_heads: PositiveInt | None = None
    """Gated DeltaNet's query and key heads. Unset is n_heads."""
    linear_value_heads: PositiveInt | None = None
    """Its value heads, each with a state. Unset is linear_key_heads."""
    linear_key_dim: PositiveInt | None = None
    """Width of its keys. Unset is that of attention's values."""
    linear_value_dim: PositiveInt | None = None
    """Width of its values. Unset is linear_key_dim."""
    conv_width: PositiveInt = 4
    """Tokens that its convolution sees."""

    rope_fraction: Annotated[float, Field(gt=0, le=1)] = 1.0
    """The leading share of each head that is rotated."""
    rope_theta: PositiveFloat = 10000.0
    """Base of the rotary frequencies."""
    rope_scaling: Literal["none", "llama3", "yarn"] = "none"
    """How frequencies are stretched for long contexts, at every sequence length."""
    rope_factor: PositiveFloat = 1.0
    """How far they are stretched."""
    original_seq_len: PositiveInt = 4096
    """The context that they are stretched from."""
    low_freq_factor: PositiveFloat = 1.0
    """llama3: frequencies with fewer turns than this in that context are fully stretched."""
    high_freq_factor: PositiveFloat = 4.0
    """llama3: those with more turns than this are kept."""
    beta_slow: PositiveFloat = 1.0
    """yarn: as low_freq_factor."""
    beta_fast: PositiveFloat = 32.0
    """yarn: as high_freq_factor."""
    yarn_truncate: bool = True
    """yarn: the blend between the two starts and ends at whole frequencies."""
    mscale: NonNegativeFloat = 0.0
    """yarn: DeepSeek's temperature, applied to whole logits. 0 is the usual YaRN temperature."""

    num_experts: NonNegativeInt = 0
    """Routed experts in a layer. 0 is a dense model."""
    top_k: PositiveInt = 1
    """Experts that each token uses."""
    moe_inter_dim: NonNegativeInt = 0
    """Width of one expert."""
    num_shared_experts: NonNegativeInt = 0
    """Experts that every token uses."""
    shared_inter_dim: NonNegativeInt = 0
    """Width of one of those. 0 is moe_inter_dim."""
    shared_expert_gate: bool = False
    """Their result is multiplied by one sigmoid for each token."""
    n_dense_layers: NonNegativeInt = 0
    """Leading layers that have a dense feed-forward instead of experts."""
    score_func: Literal["softmax", "sigmoid"] = "softmax"
    """What turns the router's logits into scores."""
    route_norm: bool = False
    """The chosen experts' weights are scaled to sum to 1."""
    route_scale: PositiveFloat = 1.0
    """They are then multiplied by this."""
    num_expert_groups: PositiveInt = 1
    """Groups that the experts form. A group scores its best expert under softmax, and its best two
    under sigmoid."""
    num_limited_groups: PositiveInt = 1
    """Groups that a token may choose from."""
    moe_bias: bool = False
    """The router and the experts have biases."""
    swiglu_limit: NonNegativeFloat = 0.0
    """The clamp of GPT-OSS's SwiGLU in the routed experts. 0 is plain SwiGLU."""

    scale_qkv_init: bool = False
    """Attention's input projections start smaller in deeper layers, as its output projection does."""
    scale_expert_gate_init: bool = False
    """So do the routed experts' gate projections."""

    @property
    def kv_heads(self) -> int:
        return self.n_heads if self.kv_lora_rank else self.n_kv_heads or self.n_heads

    @property
    def qk_width(self) -> int:
        if self.kv_lora_rank:
            return self.qk_nope_head_dim + self.qk_rope_head_dim
        return self.head_dim or self.dim // self.n_heads

    @property
    def v_width(self) -> int:
        return self.v_head_dim if self.kv_lora_rank else self.qk_width

    @property
    def rope_width(self) -> int:
        return (
            self.qk_rope_head_dim if self.kv_lora_rank else int(self.qk_width * self.rope_fraction)
        )

    @property
    def shared_width(self) -> int:
        return self.num_shared_experts * (self.shared_inter_dim or self.moe_inter_dim)

    @property
    def linear_sizes(self) -> LinearSizes:
        heads, width = self.linear_key_heads or self.n_heads, self.linear_key_dim or self.v_width
        value_heads, value_width = self.linear_value_heads or heads, self.linear_value_dim or width
        return LinearSizes(heads, value_heads, width, value_width, self.conv_width)

    @property
    def v_stride(self) -> int:
        """Latent attention's values are a slice, beside the keys' unrotated part."""
        return self.v_width + (self.qk_nope_head_dim if self.kv_lora_rank else 0)

    @property
    def group_top(self) -> int:
        return 2 if self.score_func == "sigmoid" else 1

    @property
    def n_blocks(self) -> int:
        """The layers of multi-token prediction are numbered after the others."""
        return self.n_layers + self.mtp_layers

    @property
    def reuses_embedding(self) -> bool:
        """Whether the embedding is needed again after the last layer."""
        return self.tie_embeddings or self.mtp_layers > 0

    @property
    def moe_layers(self) -> list[int]:
        return [layer for layer in range(self.n_blocks) if self.feed_forward_of(layer) == "moe"]

    def mixer_of(self, layer: int) -> str:
        return self._in_pattern(self.mixers or ["attention"], layer)

    def feed_forward_of(self, layer: int) -> str:
        if self.feed_forwards:
            return self._in_pattern(self.feed_forwards, layer)
        is_dense = min(layer, self.n_layers - 1) < self.n_dense_layers
        return "moe" if self.num_experts and not is_dense else "dense"

    def window(self, layer: int) -> int:
        slides = self._in_pattern(self.layer_types or ["sliding", "full"], layer) == "sliding"
        return self.sliding_window if slides and self.mixer_of(layer) != DELTA_NET else 0

    def _in_pattern(self, pattern: Sequence[str], layer: int) -> str:
        return pattern[min(layer, self.n_layers - 1) % len(pattern)]

    def parts(self) -> Iterator[tuple[str, plugins.Registry, str]]:
        """Yield each key that names a part, with its registry and that name."""
        yield from (("mixers", plugins.MIXERS, name) for name in self.mixers)
        yield from (("feed_forwards", plugins.FEED_FORWARDS, name) for name in self.feed_forwards)
        yield "norm", plugins.NORMS, self.norm
        yield "router", plugins.ROUTERS, self.router

    def missing_parts(self) -> list[str]:
        """Describe each part that is named here and that nothing has registered."""
        problems = []
        for key, registry, name in self.parts():
            try:
                registry.spelling(name)
            except ValueError as error:
                problems.append(f"model.args.{key}: {error}.")
        return list(dict.fromkeys(problems))

    def unbuilt(self) -> list[str]:
        """Describe each setting that asks for maths which such a model does not compute."""
        if not self.kv_lora_rank or "attention" not in (self.mixers or ["attention"]):
            return []
        asked = {
            "qk_norm = true": self.qk_norm,
            "attention_gate = true": self.attention_gate,
            f"rope_fraction = {self.rope_fraction}": self.rope_fraction != 1,
            f"n_kv_heads = {self.n_kv_heads}": self.n_kv_heads not in (None, self.n_heads),
        }
        return [f"latent attention has no {setting}" for setting, is_set in asked.items() if is_set]

    def idle_keys(self) -> dict[str, str]:
        """Map each key that refines a part which this model lacks to the key that would add it."""
        lacks = [
            ("mixers", DELTA_NET not in self.mixers, LINEAR_KEYS),
            ("attention_bias", not self.attention_bias, ["attention_output_bias"]),
            ("qk_norm", not self.qk_norm, ["qk_norm_scope"]),
            ("num_shared_experts", not self.num_shared_experts, SHARED_EXPERT_KEYS),
            ("num_experts", not self.num_experts, SHARED_EXPERT_KEYS),
        ]
        return {name: cause for cause, is_absent, names in lacks if is_absent for name in names}

    def differences(self, other: "ModelConfig") -> dict[str, tuple[Any, Any]]:
        """Return the keys that make the two compute different things, with both values."""
        a, b = self._in_effect(), other._in_effect()
        return {name: (a[name], b[name]) for name in a if name in b and a[name] != b[name]}

    def _in_effect(self) -> dict[str, Any]:
        """Spell the keys in one way, and leave out those that change nothing in a forward pass."""
        fields = self.model_dump(exclude={"scale_qkv_init", "scale_expert_gate_init"})
        fields |= {"n_kv_heads": self.kv_heads, "head_dim": self.qk_width} | self._patterns()
        if self.unbuilt():
            fields["qk_norm"] = False
        fields |= {"rope_fraction": self.rope_width / self.qk_width if not self.kv_lora_rank else 1}
        if self.shared_inter_dim == self.moe_inter_dim:
            fields["shared_inter_dim"] = 0
        fields |= dict(zip(LINEAR_KEYS, self.linear_sizes, strict=True))
        for name in self.idle_keys():
            del fields[name]
        if self.rope_factor == 1:  # No frequency is stretched, whatever the other keys say.
            fields["rope_scaling"] = "none"
            del fields["original_seq_len"], fields["low_freq_factor"], fields["high_freq_factor"]
            del fields["beta_slow"], fields["beta_fast"], fields["yarn_truncate"]
        if len(self.moe_layers) == self.n_blocks:
            del fields["hidden_dim"]
        if self.num_limited_groups == self.num_expert_groups:
            fields |= {"num_limited_groups": 1, "num_expert_groups": 1}
        if not self.num_experts:
            del fields["top_k"], fields["moe_inter_dim"], fields["route_norm"]
            del fields["num_shared_experts"]
        return fields

    def _patterns(self) -> dict[str, Any]:
        """Write each pattern out for every layer, or as empty if the other keys can say the same."""
        layers = range(self.n_layers)
        mixers = [self.mixer_of(layer) for layer in layers]
        ffns = [self.feed_forward_of(layer) for layer in layers]
        types = ["sliding" if self.window(layer) else "full" for layer in layers]
        alternating = [self._in_pattern(["sliding", "full"], layer) for layer in layers]
        dense = ffns.count("dense")
        dense_layers_lead = ffns == ["dense"] * dense + ["moe"] * (self.n_layers - dense)
        return {
            "mixers": [] if set(mixers) == {"attention"} else mixers,
            "feed_forwards": [] if dense_layers_lead else ffns,
            "n_dense_layers": dense if dense_layers_lead and self.num_experts else 0,
            "layer_types": [] if types == alternating or "sliding" not in types else types,
            "sliding_window": self.sliding_window if "sliding" in types else 0,
        }

    @model_validator(mode="after")
    def _check(self) -> Self:
        rules = [
            (
                self.head_dim or self.kv_lora_rank or self.dim % self.n_heads == 0,
                "n_heads = {n_heads} does not divide dim = {dim}. Change one, or set head_dim",
            ),
            (
                self.n_heads % self.kv_heads == 0,
                "n_kv_heads = {n_kv_heads} should divide n_heads = {n_heads}",
            ),
            (
                self.rope_width and self.rope_width % 2 == 0,
                f"a head's rotated width, {self.rope_width}, should be even and positive",
            ),
            (
                self.linear_sizes.value_heads % self.linear_sizes.key_heads == 0,
                f"linear_key_heads = {self.linear_sizes.key_heads} should divide "
                "linear_value_heads = {linear_value_heads}",
            ),
            (
                not (self.qk_norm_scope == "all_heads" and self.norm == ZERO_CENTERED),
                'qk_norm_scope = "all_heads" has no zero-centred form. Set norm = "rms"',
            ),
            (
                self.hidden_dim or len(self.moe_layers) == self.n_blocks,
                "dense layers need a positive hidden_dim",
            ),
            (
                self.sliding_window or "sliding" not in self.layer_types,
                'layer_types has "sliding", which needs a positive sliding_window',
            ),
            (
                not (self.feed_forwards and self.n_dense_layers),
                "feed_forwards and n_dense_layers both place the dense layers. Remove one",
            ),
            *(
                (
                    len(getattr(self, key)) <= self.n_layers,
                    f"{key} is longer than n_layers = {{n_layers}}. Shorten it",
                )
                for key in PATTERN_KEYS
            ),
            (
                self.low_freq_factor < self.high_freq_factor and self.beta_slow <= self.beta_fast,
                "low_freq_factor should be below high_freq_factor, and beta_slow at most beta_fast",
            ),
        ]
        if self.moe_layers:
            rules += [(self.num_experts, 'feed_forwards has "moe", which needs num_experts')]
            group = self.num_experts // self.num_expert_groups
            limited = self.num_limited_groups < self.num_expert_groups
            rules += [
                (
                    self.top_k <= self.num_experts,
                    "top_k = {top_k} should be at most num_experts = {num_experts}",
                ),
                (
                    self.num_experts % self.num_expert_groups == 0,
                    "num_expert_groups = {num_expert_groups} should divide num_experts = {num_experts}",
                ),
                (
                    self.num_limited_groups <= self.num_expert_groups,
                    "num_limited_groups should be at most num_expert_groups = {num_expert_groups}",
                ),
                (
                    self.top_k <= group * self.num_limited_groups
                    and (group >= self.group_top or not limited),
                    f"groups of {group} are too small for top_k = {{top_k}}. Lower num_expert_groups",
                ),
                (
                    self.moe_inter_dim and self.moe_inter_dim % 8 == 0 and self.dim % 8 == 0,
                    "grouped matmuls need dim = {dim} and moe_inter_dim = {moe_inter_dim} to be "
                    "positive multiples of 8",
                ),
            ]
        for holds, message in rules:
            if not holds:
                raise ValueError(message.format(**self.model_dump()))
        return self
