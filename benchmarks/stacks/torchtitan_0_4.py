"""Runs torchtitan 0.4.0 as a subject, with its own layer builders and its chunked loss.

It is imported inside the functions, because `allow_import` has to come first.
"""

import dataclasses
import importlib
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from benchmarks.stacks import torchtitan_changes as changes
from benchmarks.stacks.subject import Subject, compute_in, forward_backward, training
from benchmarks.workloads import Layer, Setup, WholeModel
from titanlite.nn.config import ModelConfig

changes.allow_import()


def _llama3_layers(flavors: Any, shape: ModelConfig, **common: Any) -> list[Any]:
    return flavors._build_llama3_layers(
        n_heads=shape.n_heads, n_kv_heads=shape.kv_heads, hidden_dim=shape.hidden_dim, **common
    )


def _deepseek_v3_layers(flavors: Any, shape: ModelConfig, **common: Any) -> list[Any]:
    same_names = {"n_dense_layers", "n_heads", "num_experts", "num_shared_experts", "mscale"}
    latent = {"q_lora_rank", "kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"}
    grouped = shape.num_expert_groups > 1
    return flavors._build_dsv3_layers(
        dense_hidden_dim=shape.hidden_dim,
        moe_hidden_dim=shape.moe_inter_dim,
        router_top_k=shape.top_k,
        router_score_func=flavors.Sigmoid.Config(),
        router_route_norm=shape.route_norm,
        router_num_expert_groups=shape.num_expert_groups if grouped else None,
        router_num_limited_groups=shape.num_limited_groups if grouped else None,
        enable_ep=False,
        **shape.model_dump(include=same_names | latent),
        **common,
    )


def _gpt_oss_layers(flavors: Any, shape: ModelConfig, **common: Any) -> list[Any]:
    original = flavors._make_gptoss_attn_config

    def resized(**options: Any) -> Any:  # Its builder fixes the heads and the window.
        options["sliding_window_size"] = shape.window(options["layer_id"]) or None
        heads = {"n_heads": shape.n_heads, "n_kv_heads": shape.kv_heads}
        return original(**options, **heads, head_dim=shape.qk_width)

    with mock.patch.object(flavors, "_make_gptoss_attn_config", resized):
        return flavors._build_gptoss_layers(
            hidden_dim=shape.moe_inter_dim,
            num_experts=shape.num_experts,
            top_k=shape.top_k,
            load_balance_coeff=None,
            enable_ep=False,
            **common,
        )


LAYERS = {"llama3": _llama3_layers, "deepseek_v3": _deepseek_v3_layers, "gpt_oss": _gpt_oss_layers}


def _config(work: WholeModel) -> Any:
    from torchtitan.config.parallelism import ParallelismConfig

    shape, replace = work.shape, dataclasses.replace
    flavors = importlib.import_module(f"torchtitan.models.{work.family}.flavors")
    # It takes a batch as one row of packed documents, so its context is the whole batch.
    base = flavors.build_model_config(
        "debugmodel", parallelism=ParallelismConfig(), seq_len=work.tokens, attn_backend="flex"
    )
    rope = replace(base.layers[0].attention.rope, dim=shape.rope_width)
    common = {"dim": shape.dim, "n_layers": shape.n_layers, "attn_backend": "flex", "rope": rope}
    return replace(
        base,
        dim=shape.dim,
        vocab_size=shape.vocab_size,
        layers=LAYERS[work.family](flavors, shape, enable_sp=False, **common),
        tok_embeddings=replace(
            base.tok_embeddings, num_embeddings=shape.vocab_size, embedding_dim=shape.dim
        ),
        norm=replace(base.norm, normalized_shape=shape.dim),
        lm_head=replace(
            base.lm_head,
            in_features=shape.dim,
            out_features=shape.vocab_size,
            param_init=flavors._output_linear_init(shape.dim),
        ),
    )


def model(work: WholeModel, setup: Setup, compiled: bool, whole: bool = False) -> Subject:
    """`compiled` turns on the regions that it compiles by default, and `whole` each block too."""
    from torchtitan.components.loss import ChunkedLossWrapper
    from torchtitan.distributed.local_compile import apply_local_compile
    from torchtitan.models.common.attention import FlexInnerAttention

    if not setup.autotune:
        changes.skip_flex_autotuning()
    config = _config(work)
    with torch.device("meta"):
        net = config.build()
    net.to_empty(device=setup.device)
    with torch.no_grad():
        net.init_states(buffer_device=setup.device)
    blocks = list(net.layers.values())
    positions = torch.arange(work.seq_len, device=setup.device).repeat(work.batch)
    masks = net._get_attention_metadata(positions) if setup.device.type == "cuda" else None
    if setup.dtype == torch.float32:
        changes.keep_experts_in_fp32(traced=whole)
    for index, block in enumerate(blocks):
        for module in block.modules():
            if masks is None and isinstance(module, FlexInnerAttention):
                module.forward = changes.flash_attention(
                    work.seq_len, work.shape.window(index), setup
                )
            if whole and hasattr(module, "inplace_wgrad_accum"):
                module.inplace_wgrad_accum = False  # It refuses to be traced.
        if whole:
            block.compile(dynamic=False)
    apply_local_compile(config.local_compile_regions if compiled else [])
    compute_in(setup, [net.tok_embeddings, *blocks, net.lm_head, net])

    chunked = ChunkedLossWrapper.Config().build()
    chunked.set_lm_head(net.lm_head)
    net._skip_lm_head = True
    count = torch.tensor([work.tokens], device=setup.device)

    def loss_of(tokens: Tensor, labels: Tensor) -> Tensor:
        hidden = net(tokens.flatten(), positions, masks, aux_loss_denominators=count)
        return chunked(hidden, labels.flatten(), count[0])[0]

    return training(net, loss_of, work, setup)


def experts(layer: Layer, setup: Setup, compiled: bool, whole: bool = False) -> Subject:
    from torchtitan.distributed.local_compile import apply_local_compile
    from torchtitan.models.common.config_utils import make_routed_experts_config

    config = make_routed_experts_config(
        dim=layer.dim,
        hidden_dim=layer.hidden,
        num_experts=layer.experts,
        top_k=layer.top_k,
        param_init={},
        enable_ep=False,
    )
    with torch.device("meta"):
        module = config.build()
    if setup.dtype == torch.float32:
        changes.keep_experts_in_fp32(traced=whole)
    apply_local_compile(["fused_binary_activation"] if compiled else [])
    if whole:
        module.compile(dynamic=False)
    inputs = layer.inputs(setup)
    counts = inputs.ids.flatten().bincount(minlength=layer.experts)  # Its router supplies these.
    return forward_backward(
        module, lambda x, ids, scores: module(x, scores, ids, counts), inputs, setup
    )
