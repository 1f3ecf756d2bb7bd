import pytest
import torch

from tests.support.jobs import relative_gap
from tests.support.models import parity_config, random_model, random_tokens
from tests.support.operators import Descending
from titanlite.errors import UserError
from titanlite.nn.context import ForwardContext
from titanlite.nn.cost import cost
from titanlite.nn.decoder import Decoder
from titanlite.nn.init import initialize
from titanlite.ops.backends import Kernels
from titanlite.ops.experts import grouped

aten = torch.ops.aten
CASES = ["llama", "llama_tied", "deepseek_v3", "gpt_oss"]


@pytest.mark.parametrize("case", CASES)
def test_biases_start_at_zero_norms_at_one_and_the_rest_at_random(case):
    model = random_model(case)
    initialize(model, 0, torch.device("cpu"))
    for name, tensor in model.state_dict().items():
        if name.endswith(("bias", "b13", "b2", "norm.weight")):
            assert (tensor == name.endswith("norm.weight")).all(), name
        else:
            assert len(tensor.unique()) > 0.9 * tensor.numel(), name


def test_a_parameter_or_buffer_that_is_never_initialised_is_named():
    model = Decoder(parity_config("gpt_oss")[1])
    del model.blocks[1].moe.experts.inits["b2"]
    del model.routers[1].gate.inits["bias"]
    model.norm.register_buffer("extra", torch.zeros(3))
    names = "layers.1.moe.router.gate.bias, layers.1.moe.experts.b2, norm.extra"
    with pytest.raises(UserError, match=rf"initialised: {names}\."):
        initialize(model, 0, torch.device("cpu"))


@pytest.mark.parametrize("case", CASES)
def test_a_packed_document_has_the_logits_that_it_has_alone(case):
    model, tokens = random_model(case), random_tokens(1, 20)
    positions = torch.cat([torch.arange(7), torch.arange(13)])[None]
    documents = torch.tensor([0, 7, 20], dtype=torch.int32)
    packed = model(tokens, None, ForwardContext(Kernels(2**20, "cpu_flash"), positions, documents))
    assert relative_gap(packed, torch.cat([model(tokens[:, :7]), model(tokens[:, 7:])], 1)) < 1e-5


class Flops(Descending):
    total = 0

    def run(self, func, args, kwargs):
        op = func.overloadpacket
        if op in (aten.mm, aten.bmm, aten._grouped_mm, aten.addmm, aten.addmm_):
            a, b = args[1:3] if op in (aten.addmm, aten.addmm_) else args[:2]
            self.total += 2 * a.numel() * b.shape[-1]
        return func(*args, **kwargs)


@pytest.mark.parametrize("case", CASES)
def test_the_flop_formula_agrees_with_a_traced_count(case, monkeypatch):
    def banded(q, k, v, sinks, mask, scale, kernels):
        """The stated convention: each query meets a window of keys, or the whole row."""
        keys = slice(mask.window or None)
        k, v = (t[:, keys].repeat_interleave(q.shape[2] // t.shape[2], 2) for t in (k, v))
        return torch.einsum("bhqk,bkhd->bqhd", torch.einsum("bqhd,bkhd->bhqk", q, k), v)

    monkeypatch.setattr("titanlite.nn.attention.attention", banded)
    # The model's FLOPs leave out blank rows and the experts' biases.
    sort = grouped.sort_pairs
    monkeypatch.setattr(grouped, "sort_pairs", lambda *args: sort(*args[:4], training=False))
    shape = parity_config(case)[1].model_copy(update={"moe_bias": False})
    model, tokens = Decoder(shape), random_tokens(2, 24)
    initialize(model, 0, torch.device("cpu"))
    with Flops() as flops:
        model(tokens, tokens).backward()
    assert flops.total == cost(shape, 24).flops_per_token * tokens.numel()
