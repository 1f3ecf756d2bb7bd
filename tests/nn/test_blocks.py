"""Patterns of layers, what a key may change, and hooks."""

import collections
from unittest import mock

import pytest
import torch

from tests.support.hugging_face import assert_same_model, exported, from_folder, random_model
from tests.support.jobs import flags, make_state, random_batch
from tests.support.layouts import options
from tests.support.models import model_of
from tests.support.plugins import forgetting_plugins
from tests.support.ranks import on_ranks
from tests.support.runs import command
from tests.support.saves import assert_same_run, saving, succeed
from titanlite import load_config, load_model, register_family
from titanlite.errors import UserError
from titanlite.nn.block_config import block_configs
from titanlite.nn.config import ModelConfig
from titanlite.nn.decoder import Decoder
from titanlite.nn.init import initialize
from titanlite.nn.roles import parameter_roles
from titanlite.train.passes import forward_backward

SIZES = {"vocab_size": 272, "dim": 32, "n_layers": 2, "n_heads": 4, "hidden_dim": 48}
EXPERTS = {"num_experts": 4, "top_k": 2, "moe_inter_dim": 16}


@pytest.fixture(autouse=True)
def forget_families():
    with forgetting_plugins():
        yield


def tiny(name, **args):
    return model_of(name=name, flavor="tiny", args=args)[1]


@pytest.mark.parametrize(
    ("name", "args", "windows", "kinds"),
    [
        ("gpt_oss", {"sliding_window": 5}, [5, 0, 5, 0, 5], "mmmmm"),
        (
            "gpt_oss",
            {"sliding_window": 5, "layer_types": ["full", "Sliding"]},
            [0, 5, 0, 5, 0],
            "mmmmm",
        ),
        ("llama3", {"sliding_window": 7, "layer_types": ["sliding"]}, [7] * 5, "ddddd"),
        ("deepseek_v3", {}, [0] * 5, "dmmmm"),
        ("deepseek_v3", {"feed_forwards": ["moe", "moe", "dense"]}, [0] * 5, "mmdmm"),
        (
            "gpt_oss",
            {"sliding_window": 0, "feed_forwards": ["moe", "dense"], "hidden_dim": 8},
            [0] * 5,
            "mdmdm",
        ),
    ],
)
def test_a_pattern_repeats_over_the_layers(name, args, windows, kinds):
    blocks = block_configs(tiny(name, n_layers=5, **args))
    assert [block.mixer.window for block in blocks] == windows
    assert "".join(block.ffn.kind[0] for block in blocks) == kinds


@pytest.mark.parametrize(
    ("name", "args", "message"),
    [
        ("llama3", {"layer_types": ["sliding"]}, "needs a positive sliding_window"),
        ("llama3", {"layer_types": ["full"] * 9}, "longer than n_layers"),
        ("llama3", {"feed_forwards": ["moe"]}, "needs num_experts"),
        ("llama3", {"mixers": ["atention"]}, "Did you mean attention?"),
        ("gpt_oss", {"feed_forwards": ["dense", "moe"]}, "positive hidden_dim"),
        ("gpt_oss", {"layer_types": ["full"], "sliding_window": 3}, "does nothing"),
        ("deepseek_v3", {"feed_forwards": ["moe"], "n_dense_layers": 1}, "Remove one"),
    ],
)
def test_a_pattern_that_cannot_be_built_is_refused(name, args, message):
    with pytest.raises(UserError, match=message):
        tiny(name, **args)


@pytest.mark.parametrize(
    ("model_type", "changes"),
    [
        ("gpt_oss", {"layer_types": ["full_attention", *["sliding_attention"] * 2]}),
        ("qwen3_moe", {"mlp_only_layers": [1]}),
        ("qwen3_moe", {"decoder_sparse_step": 2}),
    ],
)
def test_another_pattern_matches_transformers_and_is_exported(tmp_path, model_type, changes):
    theirs = random_model(model_type, num_hidden_layers=3, **changes)
    theirs.save_pretrained(tmp_path / "theirs")
    assert_same_model(tmp_path / "theirs", theirs)
    assert_same_model(
        tmp_path / "theirs", from_folder(exported(tmp_path / "theirs", tmp_path / "o"))
    )


def initial_weights(config):
    model = Decoder(config)
    initialize(model, 0, torch.device("cpu"))
    return model.state_dict()


@pytest.mark.parametrize("change", [{"sinks": True}, {"swiglu_limit": 7.0}, {"qk_norm": True}])
def test_a_key_leaves_the_initial_values_of_other_weights_alone(change):
    register_family("mine", {"tiny": SIZES | EXPERTS})
    before, after = initial_weights(tiny("mine")), initial_weights(tiny("mine", **change))
    assert all(torch.equal(after[name], weight) for name, weight in before.items())


def test_a_mix_that_is_not_built_is_refused():
    register_family("mine", {"tiny": SIZES | {"kv_lora_rank": 8}})
    with pytest.raises(UserError, match="latent attention has no qk_norm = true"):
        tiny("mine", qk_norm=True)


def test_a_stored_model_with_a_refused_mix_opens_and_resumes_as_it_was_built(tmp_path):
    latent = SIZES | {"kv_lora_rank": 8, "qk_nope_head_dim": 8, "qk_rope_head_dim": 4}
    register_family("mine", {"tiny": latent | {"qk_norm": True}, "plain": latent})
    run, mine = tmp_path / "run", "--model.name=mine"
    with mock.patch.object(ModelConfig, "unbuilt", return_value=[]):  # As release 0.1.0 did.
        succeed(saving(run, mine, steps=2))
    assert load_model(run).config.qk_norm
    said = succeed(saving(run, mine, steps=4))
    assert "built as it was stored: latent attention has no qk_norm" in said.out + said.err
    succeed(saving(tmp_path / "plain", mine, "--model.flavor=plain", steps=4))
    assert_same_run(run, tmp_path / "plain", 4)
    assert command(*saving(tmp_path / "new", mine)).status == 2


def test_a_registered_flavor_with_gpt_osss_features_starts_as_gpt_oss_does():
    ours = tiny("gpt_oss", n_layers=2)
    released_fields = ours.model_dump(exclude={"scale_qkv_init", "scale_expert_gate_init"})
    register_family("mine", {"tiny": released_fields})
    actual, expected = initial_weights(tiny("mine")), initial_weights(ours)
    assert all(torch.equal(actual[name], weight) for name, weight in expected.items())
    assert actual["layers.1.attention.wq.weight"].std() == pytest.approx(0.01, rel=0.05)


def test_each_parameter_has_a_role():
    roles = parameter_roles(Decoder(tiny("gpt_oss", n_layers=1)))
    by_role = collections.defaultdict(set)
    for name, role in roles.items():
        by_role[role].add(name.removeprefix("layers.0.").removesuffix(".weight"))
    attention = {f"attention.w{x}" for x in "qkvo"}
    assert by_role == {
        "embedding": {"tok_embeddings"},
        "head": {"output"},
        "norm": {"attention_norm", "ffn_norm", "norm"},
        "router": {"moe.router.gate"},
        "matrix": attention,
        "expert": {"moe.experts.w13", "moe.experts.w2"},
        "bias": {f"{name}.bias" for name in (*attention, "moe.router.gate")}
        | {"attention.sinks", "moe.experts.b13", "moe.experts.b2"},
    }


PARTS = [
    "layers.0",
    "layers.0.attention",
    "layers.0.feed_forward",
    "layers.1.moe",
    "layers.1.moe.router",
    "layers.1.moe.router.gate",
    "layers.1.moe.experts",
    "layers.1.moe.shared_experts",
]


def gradients_with_a_hook_on_each_part(words):
    """Return the parts whose hook fired, and whether doubling each one's result moved a gradient."""
    config = load_config(None, words)
    state, fired, norms = make_state(config), [], []

    def double(name, module, args, out):
        fired.append(name)
        return out._replace(weights=2 * out.weights) if name.endswith("router") else 2 * out

    for name in (None, *PARTS):
        part = state.model.get_submodule(name or "")
        hook = part.register_forward_hook(lambda *a, name=name: name and double(name, *a))
        norms.append(
            forward_backward(state, random_batch(config, state.world, 1), {}).read().grad_norm
        )
        state.optimizer.zero_grad()
        hook.remove()
    return list(dict.fromkeys(fired)), [norm != norms[0] for norm in norms[1:]]


@pytest.mark.parametrize(
    ("ranks", "layout"), [(1, ""), (2, "fsdp experts"), (2, "expert full"), (2, "tensor op")]
)
def test_a_forward_hook_fires_on_each_part_and_can_change_its_result(ranks, layout):
    words = flags("deepseek_v3", "--model.args.n_layers=2", *options(layout))
    results = on_ranks(ranks, gradients_with_a_hook_on_each_part, words)
    assert results == [(PARTS, [True] * len(PARTS))] * ranks
