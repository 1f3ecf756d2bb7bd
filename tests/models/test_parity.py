import json
import re

import pytest
import torch
import torch.nn.functional as F
import transformers

from tests.support.jobs import relative_gap
from tests.support.models import PARITY, parity_config, random_model, random_tokens
from titanlite.models import read_hf_config
from titanlite.models.family import find_rule
from titanlite.nn.cost import cost


def as_transformers(family, tensors):
    """Our tensors as transformers holds them in memory, where a layer's experts are stacked."""
    theirs = {}
    for name, tensor in tensors.items():
        rule = find_rule(family.rules, name)
        if rule.interleaved:
            tensor = torch.stack(tensor.chunk(2, dim=1), dim=2).flatten(1, 2)
        stacked = re.sub(r"#\.(\w+)\.weight", r"\1", rule.theirs[0].replace("#.gate", "#.gate_up"))
        theirs[stacked] = tensor.mT if rule.transposed else tensor
    return theirs


def their_config(family, shape):
    return transformers.AutoConfig.for_model(**family.to_hf(shape))


@pytest.mark.parametrize("seq", [12, 40], ids=["below_original_length", "above"])
@pytest.mark.parametrize("case", PARITY)
def test_logits_and_every_gradient_match_transformers(case, seq):
    family, shape = parity_config(case)
    ours = random_model(case)
    theirs = transformers.AutoModelForCausalLM.from_config(
        their_config(family, shape), attn_implementation="eager", experts_implementation="eager"
    )
    weights = as_transformers(family, dict(ours.named_parameters()))
    assert weights.keys() == dict(theirs.named_parameters()).keys()
    if family.has_balancing_bias(shape):
        weights |= as_transformers(family, dict(ours.named_buffers()))
    if shape.tie_embeddings:
        weights["lm_head.weight"] = ours.tok_embeddings.weight
    theirs.load_state_dict(weights)

    tokens, labels = random_tokens(2, seq), random_tokens(2, seq, seed=1)
    logits = theirs(tokens, use_cache=False).logits
    expected = F.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="sum")
    loss = ours(tokens, labels)
    assert relative_gap(ours(tokens), logits) < 1e-4
    assert relative_gap(loss, expected) < 1e-5
    (loss + expected).backward()
    gradients = as_transformers(family, {name: p.grad for name, p in ours.named_parameters()})
    for name, parameter in theirs.named_parameters():
        assert relative_gap(gradients[name], parameter.grad) < 1e-4, name


@pytest.mark.parametrize(
    ("case", "change"),
    [
        ("llama", {"rope_factor": 1.0}),
        ("deepseek_v3", {"rope_factor": 1.0}),
        ("deepseek_v3", {"num_limited_groups": 4}),
        ("deepseek_v2_groups", {"num_limited_groups": 4}),
        ("gpt_oss", {"rope_factor": 1.0}),
        ("gpt_oss", {"yarn_truncate": True}),
        ("gpt_oss", {"swiglu_limit": 100.0}),
        ("gpt_oss", {"sliding_window": 6}),
    ],
)
def test_the_parity_configs_really_use_each_feature(case, change):
    tokens = random_tokens(2, 12)
    assert relative_gap(random_model(case, **change)(tokens), random_model(case)(tokens)) > 1e-3


@pytest.mark.parametrize("spelling", ["rope_parameters", "rope_type", "type"])
@pytest.mark.parametrize("case", PARITY)
def test_a_config_that_transformers_saved_gives_the_same_shape(case, spelling, tmp_path):
    family, shape = parity_config(case)
    their_config(family, shape).save_pretrained(tmp_path)
    file = tmp_path / "config.json"
    if spelling != "rope_parameters":
        config = json.loads(file.read_text())
        rope = config.pop("rope_parameters")
        config["rope_theta"], kind = rope.pop("rope_theta"), rope.pop("rope_type")
        config["rope_scaling"] = None if kind == "default" else rope | {spelling: kind}
        file.write_text(json.dumps(config))
    found, read = read_hf_config(tmp_path)
    assert found is family
    explicit = {"head_dim": read.head_dim} if read.qk_width == shape.qk_width else {}
    assert read.model_dump() == shape.model_dump() | explicit


@pytest.mark.parametrize(
    ("kind", "parameters"),
    [("llama", 6_738_415_616), ("deepseek_v3", 671_026_404_352), ("gpt_oss", 116_829_156_672)],
)
def test_transformers_default_configs_are_read_as_the_published_models(kind, parameters, tmp_path):
    transformers.AutoConfig.for_model(kind).save_pretrained(tmp_path)
    assert cost(read_hf_config(tmp_path / "config.json")[1], 1).parameters == parameters
