"""Runs transformers as a subject, with its fastest attention and grouped matmuls for the experts."""

import torch
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM, Qwen3MoeConfig
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts

from benchmarks.stacks.subject import Subject, compute_in, forward_backward, training
from benchmarks.workloads import Layer, Setup, WholeModel
from titanlite.models import FAMILIES


def model(work: WholeModel, setup: Setup, compiled: bool) -> Subject:
    shape = work.shape
    config = AutoConfig.for_model(**FAMILIES[work.family].to_hf(shape), use_cache=False)
    # SDPA has no sinks, and flex attention has no backward on a CPU.
    with_sinks = "flex_attention" if setup.device.type == "cuda" else "eager"
    choices = {"attn_implementation": with_sinks if shape.sinks else "sdpa"}
    if shape.num_experts:
        choices["experts_implementation"] = "grouped_mm"
    with setup.device:
        net = AutoModelForCausalLM.from_config(config, dtype=torch.float32, **choices).train()
    if compiled:
        for block in net.model.layers:
            block.compile(dynamic=False)
        net.loss_function = torch.compile(net.loss_function, dynamic=False)
    compute_in(setup, [*net.model.layers, net])

    def loss_of(tokens: Tensor, labels: Tensor) -> Tensor:
        return net(input_ids=tokens, labels=labels, shift_labels=labels).loss

    return training(net, loss_of, work, setup)


def experts(layer: Layer, setup: Setup, compiled: bool) -> Subject:
    config = Qwen3MoeConfig(  # type: ignore[call-arg]
        hidden_size=layer.dim,
        moe_intermediate_size=layer.hidden,
        num_experts=layer.experts,
        num_experts_per_tok=layer.top_k,
        experts_implementation="grouped_mm",
    )
    with torch.device("meta"):
        module = Qwen3MoeExperts(config)

    def call(x: Tensor, ids: Tensor, scores: Tensor) -> Tensor:
        return module(x, ids, scores.to(x.dtype))  # Its router gives scores in this dtype.

    run = torch.compile(call, dynamic=False) if compiled else call
    return forward_backward(module, run, layer.inputs(setup), setup)
