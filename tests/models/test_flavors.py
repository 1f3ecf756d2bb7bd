import json

import pytest

from tests.support.models import model_of, parity_config
from titanlite.errors import UserError
from titanlite.nn.cost import cost


@pytest.mark.parametrize(
    ("name", "flavor", "parameters"),
    [
        ("llama3", "8B", 8_030_261_248),
        ("llama3", "70B", 70_553_706_496),
        ("llama3", "405B", 405_853_388_800),
        ("deepseek_v3", "16B", 15_706_484_224),
        ("deepseek_v3", "236B", 235_741_434_880),
        ("deepseek_v3", "671B", 671_026_404_352),
        ("gpt_oss", "20b", 20_914_757_184),
        ("gpt_oss", "120b", 116_829_156_672),
    ],
)
def test_a_flavor_has_its_published_parameter_count(name, flavor, parameters):
    shape = model_of(name=name, flavor=flavor)[1]
    assert cost(shape, 1).parameters == parameters
    assert shape.mask_documents == (name == "deepseek_v3")


@pytest.mark.parametrize("suffix", ["", "_flex", "_flex_attn", "_varlen"])
@pytest.mark.parametrize("name", ["llama3", "deepseek_v3", "gpt_oss"])
def test_a_suffix_masks_documents(name, suffix):
    assert model_of(name=name, flavor="debugmodel" + suffix)[1].mask_documents == bool(suffix)


@pytest.mark.parametrize(
    ("name", "args", "message"),
    [
        ("llama3", {"n_layer": 2}, "model.args.n_layer.*Did you mean n_layers"),
        ("llama3", {"top_k": 2}, "llama3 has no model.args.top_k"),
        ("llama3", {"dim": "wide"}, "model.args.dim = 'wide'"),
        ("llama3", {"n_layers": 0}, "model.args.n_layers = 0"),
        ("llama3", {"n_heads": 6}, "n_heads = 6 does not divide dim = 128"),
        ("llama3", {"n_kv_heads": 3}, "n_kv_heads = 3 should divide n_heads = 4"),
        ("llama3", {"head_dim": 7}, "should be even"),
        ("llama3", {"beta_fast": 8}, "model.args.beta_fast does nothing"),
        ("gpt_oss", {"top_k": 9}, "top_k = 9 should be at most num_experts = 8"),
        ("gpt_oss", {"moe_inter_dim": 20}, "multiples of 8"),
        ("deepseek_v3", {"num_expert_groups": 3}, "should divide num_experts = 8"),
        ("deepseek_v3", {"top_k": 5}, "too small for top_k = 5"),
        ("deepseek_v3", {"hidden_dim": 0}, "positive hidden_dim"),
    ],
)
def test_a_bad_override_is_named(name, args, message):
    with pytest.raises(UserError, match=message):
        model_of(name=name, flavor="tiny", args=args)


def config_folder(folder, case, **changes):
    family, shape = parity_config(case)
    (folder / "config.json").write_text(json.dumps(family.to_hf(shape) | changes))
    return family.name, str(folder)


def test_overrides_apply_to_a_hugging_face_config(tmp_path):
    name, flavor = config_folder(tmp_path, "gpt_oss")
    shape = model_of(name=name, flavor=flavor, args={"n_layers": 5})[1]
    assert (shape.n_layers, shape.num_experts) == (5, 12)


@pytest.mark.parametrize(
    ("case", "changes"),
    [
        ("llama", {"hidden_act": "gelu"}),
        ("llama", {"mlp_bias": True}),
        ("llama", {"model_type": "bert"}),
        ("deepseek_v2", {"norm_topk_prob": True}),
        ("deepseek_v3", {"rope_interleave": False}),
        ("gpt_oss", {"layer_types": ["full_attention", "linear_attention"]}),
    ],
)
def test_a_config_that_the_decoder_cannot_compute_is_refused_by_key(case, changes, tmp_path):
    name, flavor = config_folder(tmp_path, case, **changes)
    with pytest.raises(UserError, match=next(iter(changes))):
        model_of(name=name, flavor=flavor)
