"""Runs torchtitan 0.2.2, the newest release that imports on torch 2.11, as a subject on a GPU.

It has no chunked loss. Its attention is SDPA, which prefers cuDNN, except where sinks need flex.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention.flex_attention import flex_attention
from torchtitan.components.loss import build_cross_entropy_loss
from torchtitan.config import JobConfig
from torchtitan.models import deepseek_v3, gpt_oss, llama3
from torchtitan.models.attention import FlexAttentionWrapper
from torchtitan.models.llama3.infra.parallelize import apply_compile as compile_dense
from torchtitan.models.llama4.infra.parallelize import apply_compile as compile_sparse
from torchtitan.models.moe import MoE, MoEArgs

from benchmarks.stacks.subject import Subject, compute_in, forward_backward, training
from benchmarks.workloads import Layer, Setup, WholeModel, on_dry_gpu
from titanlite.nn.config import ModelConfig

COMMON = {"vocab_size", "dim", "n_layers", "n_heads"}


def _moe_args(shape: ModelConfig) -> MoEArgs:
    grouped = shape.num_expert_groups > 1
    same_names = {"num_experts", "num_shared_experts", "top_k", "score_func", "route_norm"}
    return MoEArgs(
        gate_bias=shape.moe_bias,
        score_before_experts=False,
        num_expert_groups=shape.num_expert_groups if grouped else None,
        num_limited_groups=shape.num_limited_groups if grouped else None,
        **shape.model_dump(include=same_names),
    )


def _llama3(shape: ModelConfig, seq_len: int) -> nn.Module:
    args = llama3.TransformerModelArgs(
        n_kv_heads=shape.kv_heads,
        # It derives the feed-forward's width, and rounds that up to a multiple.
        ffn_dim_multiplier=1 / shape.dim,
        multiple_of=shape.hidden_dim,
        max_seq_len=seq_len,
        attn_type="sdpa",
        **shape.model_dump(include=COMMON),
    )
    return llama3.Transformer(args)


def _deepseek_v3(shape: ModelConfig, seq_len: int) -> nn.Module:
    latent = {"q_lora_rank", "kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"}
    args = deepseek_v3.DeepSeekV3ModelArgs(
        inter_dim=shape.hidden_dim,
        moe_args=_moe_args(shape),
        max_seq_len=seq_len,
        attn_type="sdpa",
        **shape.model_dump(include=COMMON | latent | {"n_dense_layers", "moe_inter_dim", "mscale"}),
    )
    args.moe_impl = "standard"  # This is no field. Its trainer adds it.
    return deepseek_v3.DeepSeekV3Model(args)


def _gpt_oss(shape: ModelConfig, seq_len: int) -> nn.Module:
    args = gpt_oss.GptOssModelArgs(
        n_kv_heads=shape.kv_heads,
        head_dim=shape.qk_width,
        sliding_window_size=shape.sliding_window,
        moe_args=_moe_args(shape),
        max_seq_len=seq_len,
        **shape.model_dump(include=COMMON | {"moe_inter_dim"}),
    )
    return gpt_oss.GptOssModel(args).float()  # Its blocks would keep their weights in bf16.


MODELS = {"llama3": _llama3, "deepseek_v3": _deepseek_v3, "gpt_oss": _gpt_oss}


def _compile(net: Any, work: WholeModel, config: JobConfig, whole: bool) -> None:
    if work.family == "llama3" or (whole and work.family == "deepseek_v3"):
        compile_dense(net, config.compile)
        return
    compile_sparse(net, config.compile, ep_enabled=False)
    if whole:  # GPT-OSS's experts branch on a value from the device, so no block is one graph.
        gpt_oss.model.moe.swiglu = torch.compile(gpt_oss.model.moe.swiglu, fullgraph=True)


def _trust_repeats() -> None:
    """GPT-OSS's biases are repeated by counts, whose check reads as false on the dry GPU."""

    def repeat(x: Tensor, repeats: Tensor, dim: int) -> Tensor:
        return torch.repeat_interleave(x, repeats, dim, output_size=int(repeats.sum()))

    Tensor.repeat_interleave = repeat  # type: ignore[method-assign, assignment]


def model(work: WholeModel, setup: Setup, compiled: bool, whole: bool = False) -> Subject:
    """`compiled` applies its own functions for that, and `whole` also takes what they leave out."""
    if not setup.autotune:
        FlexAttentionWrapper._compiled_flex_attn = torch.compile(flex_attention)
    if work.shape.moe_bias and on_dry_gpu():
        _trust_repeats()
    with torch.device("meta"):
        net: Any = MODELS[work.family](work.shape, work.seq_len)
    net.to_empty(device=setup.device)
    with torch.no_grad():
        net.init_weights(buffer_device=setup.device)
    masks = None
    if work.shape.sinks:  # Causal masks take only a shape from the tokens.
        masks = net.get_attention_masks(torch.empty(work.batch, work.seq_len), tokenizer=None)

    config = JobConfig()
    config.compile.enable = compiled
    if compiled:
        _compile(net, work, config, whole)
    compute_in(setup, [net.tok_embeddings, *net.layers.values(), net])
    summed_loss = build_cross_entropy_loss(config)

    def loss_of(tokens: Tensor, labels: Tensor) -> Tensor:
        return summed_loss(net(tokens, attention_masks=masks), labels) / work.tokens

    return training(net, loss_of, work, setup)


class _GivenRouting(nn.Module):
    """This takes the place of its router, which its MoE layer always calls."""

    def __init__(self, scores: Tensor, ids: Tensor, experts: int) -> None:
        super().__init__()
        self.top_k = ids.shape[1]
        self.routing = scores, ids, ids.flatten().histc(experts, 0, experts)

    def forward(self, x: Tensor, expert_bias: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        return self.routing


def experts(layer: Layer, setup: Setup, compiled: bool, whole: bool = False) -> Subject:
    args = MoEArgs(
        num_experts=layer.experts,
        num_shared_experts=0,
        top_k=layer.top_k,
        score_before_experts=False,
        load_balance_coeff=None,
    )
    with torch.device("meta"):
        module = MoE(args, layer.dim, layer.hidden)
    inputs = layer.inputs(setup)
    router = _GivenRouting(inputs.scores, inputs.ids, layer.experts)
    if whole:
        module.compile(fullgraph=True)
    elif compiled:  # Its function takes a whole model.
        block: Any = nn.ModuleDict({"moe": module})
        block.moe_enabled = True
        net = nn.ModuleDict({"layers": nn.ModuleDict({"0": block})})
        compile_sparse(net, JobConfig().compile, ep_enabled=False)
    module.router = router
    return forward_backward(module, lambda x, ids, scores: module(x[None])[0], inputs, setup)
