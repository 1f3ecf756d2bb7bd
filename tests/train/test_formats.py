"""Whole models in 8 bits."""

from unittest import mock

import pytest
import torch

from tests.support.jobs import flags, observe, relative_gap
from tests.support.quantized import RECIPES, converters
from tests.support.runs import command, job, train
from tests.support.saves import assert_same_run, assert_same_tensors, saving, succeed, tensors
from titanlite import load_config
from titanlite.errors import UserError
from titanlite.models import resolve
from titanlite.nn.decoder import Decoder
from titanlite.train import kernel_choice
from titanlite.train.job import resolve_job
from titanlite.transforms.quantize import convert

SHALLOW = "--model.args.n_layers=2"
SPLIT = ["--parallelism.expert_parallel_degree=2", "--parallelism.expert_capacity_factor=4"]
HALVES = "--training.local_batch_size=4"
BY_OP = [
    "--activation_checkpoint.mode=selective",
    "--activation_checkpoint.selective_ac_option=op",
]


def small(recipe, *more):
    return flags("gpt_oss", SHALLOW, *converters(recipe), *more)


def worst_gap(actual, expected):
    return max(relative_gap(actual.gradients[n], g) for n, g in expected.gradients.items())


@pytest.mark.parametrize("recipe", RECIPES)
def test_recomputing_and_repeating_change_no_bit(recipe):
    plain = observe(1, small(recipe), 2)
    for words in ([], ["--activation_checkpoint.mode=full"], BY_OP):
        other = observe(1, small(recipe, *words), 2)
        assert other.losses == plain.losses
        assert_same_tensors(other.gradients, plain.gradients)
    high = observe(1, flags("gpt_oss", SHALLOW, converters(recipe)[0]), 0)
    assert 1e-2 < worst_gap(plain, high) < 0.5


@pytest.mark.parametrize("recipe", RECIPES)
def test_fsdp_equals_one_process_on_the_same_microbatches(recipe):
    words = small(recipe, HALVES)
    assert worst_gap(observe(2, words, 0), observe(1, words, 0)) < 1e-5


@pytest.mark.parametrize("recipe", RECIPES)
def test_expert_parallelism_changes_only_which_rows_share_a_scale(recipe):
    static, exact = (
        observe(2, small(recipe, HALVES, *words), 0)
        for words in (SPLIT, [SPLIT[0], "--parallelism.expert_dispatch=exact"])
    )
    assert worst_gap(static, exact) < 1e-5
    whole = observe(1, small(recipe, HALVES), 0)
    for name, gradient in whole.gradients.items():
        # An expert's rows now come from both ranks. Only its weight gradient is scaled along them.
        regrouped = recipe == "tensorwise" or name.endswith(("w13", "w2"))
        assert relative_gap(static.gradients[name], gradient) < (0.2 if regrouped else 1e-5), name


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["rowwise", "mxfp8"])
def test_rows_that_travel_in_8_bits_over_two_hops_arrive_as_the_experts_would_round_them(recipe):
    """With no bias in the experts, gradients travel so too."""
    words = flags("qwen3", SHALLOW, *converters(recipe), "--training.local_batch_size=2")
    hops = "--parallelism.expert_parallel_degree=4", "--parallelism.ranks_per_node=2", SPLIT[1]
    split, whole = observe(4, [*words, *hops], 0), observe(1, words, 0)
    for name, gradient in whole.gradients.items():
        most = 0.2 if name.endswith(("w13", "w2")) else 1e-5
        assert relative_gap(split.gradients[name], gradient) < most, name


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "ranks", "words"),
    [("tensorwise", 1, []), ("mxfp8", 2, [HALVES, *SPLIT, *BY_OP, "--lora.rank=4"])],
)
def test_compiled_gradients_match_eager_ones(recipe, ranks, words):
    words = small(recipe, "--model.args.n_layers=1", *words)
    traced = "--compile.enable", "--compile.backend=aot_eager", "--compile.components=model"
    assert worst_gap(observe(ranks, [*words, *traced], 0), observe(ranks, words, 0)) < 1e-5


def test_checkpoints_resume_bit_for_bit_and_move_between_precisions(tmp_path):
    mx, high = [SHALLOW, *converters("mxfp8")], [SHALLOW, converters("mxfp8")[0]]
    succeed(saving(tmp_path / "unbroken", *mx))
    for steps in (2, 4):
        succeed(saving(tmp_path / "run", *mx, steps=steps))
    assert_same_run(tmp_path / "run", tmp_path / "unbroken", 4)
    for steps, words in ((6, high), (8, [SHALLOW, *converters("rowwise")])):
        said = succeed(saving(tmp_path / "run", *words, steps=steps))
        assert f"step-{steps - 2}." in said.out + said.err
    kinds = [{n: t.dtype for n, t in tensors(tmp_path / "run", s).items()} for s in (4, 6, 8)]
    assert kinds[0] == kinds[1] == kinds[2]


def converted(family, *words):
    config = load_config(None, flags(family, SHALLOW, *words))
    with torch.device("meta"):
        model = Decoder(resolve(config)[1])
    lines = convert(model, config.model.converters, config.quantize, False)
    recipes = {n: m.precision.recipe for n, m in model.named_modules() if hasattr(m, "precision")}
    return lines, {name: recipe for name, recipe in recipes.items() if recipe}


def test_the_run_lists_what_it_converted_and_what_it_left_and_why(tmp_path):
    words = [*converters("mxfp8"), "--quantize.linear.mx.filter_fqns=wo,layers.1.attention"]
    lines, recipes = converted("gpt_oss", *words)
    chosen = "layers.0.attention.wq", "layers.0.moe.experts", "layers.1.moe.experts"
    assert recipes == dict.fromkeys(chosen, "mxfp8")
    assert lines == [
        "Converted to mxfp8: 3 modules: attention.wq, moe.experts",
        "Left in high precision (a width is not a multiple of 32): 2 modules: attention.wk, "
        "attention.wv",
        "Left in high precision (errors there cost most): 4 modules: tok_embeddings, output, "
        "moe.router.gate",
        "Left in high precision (filtered out): 5 modules: attention.wo, attention.wq, "
        "attention.wk, attention.wv",
    ]
    said = train(tmp_path / "run", SHALLOW, *words)
    assert "Converted to mxfp8, emulated: 3 modules" in said.out + said.err


def test_fqns_choose_among_the_experts():
    words = "--model.converters=quantize.grouped_mm.float8", "--quantize.grouped_mm.float8.fqns=s.1"
    assert converted("gpt_oss", *words)[1] == {"layers.1.moe.experts": "rowwise"}


@pytest.mark.parametrize(
    ("family", "words", "message"),
    [
        ("gpt_oss", "float8 --float8.filter_fqns=wz", "matches nothing. It could match attention"),
        ("gpt_oss", "float8 --float8.moe_fqns=expret", "It could match moe.experts."),
        ("gpt_oss", "float8 --float8.filter_fqns=auto_filter_small_kn", "converts nothing"),
        ("llama3", "quantize.grouped_mm.mx", "this model has none"),
        ("gpt_oss", "float8,mx", "both float8 and mx"),
    ],
)
def test_a_converter_that_cannot_do_what_it_says_is_refused(tmp_path, family, words, message):
    words = f"--model.converters={words}".split()
    said = command("train", *job(tmp_path / "run", *words, family=family))
    assert said.status == 2 and message in " ".join(said.err.split())


FP8 = "tensorwise, rowwise, rowwise_with_gw_hp"


@pytest.mark.parametrize(
    ("capability", "recipe", "message"),
    [
        ((8, 0), "rowwise", "no rowwise for linear layers. It supports bfloat16."),
        ((8, 9), "rowwise", "no rowwise for experts. It supports bfloat16."),
        ((9, 0), "mxfp8", f"no mxfp8 for linear layers. It supports {FP8}, bfloat16."),
        ((10, 0), "tensorwise", "no tensorwise for experts. It supports mxfp8, bfloat16."),
        ((12, 0), "mxfp8", "no mxfp8 for experts. It supports bfloat16."),
        ((9, 0), "rowwise", None),
        ((10, 0), "mxfp8", None),
    ],
)
def test_a_card_that_lacks_a_format_says_what_it_has(capability, recipe, message):
    world = mock.Mock(device=torch.device("cuda"), on_each=lambda check: check())

    def check(*more):
        config = load_config(
            None, small(recipe, "--training.mixed_precision_param=bfloat16", *more)
        )
        kernel_choice._check_formats(resolve_job(config, 1, capability), world, "grouped_mm")

    with (
        mock.patch.object(torch.cuda, "get_device_capability", return_value=capability),
        mock.patch.object(kernel_choice, "device_name", return_value="The card"),
        mock.patch.object(kernel_choice, "Checker") as checker,
    ):
        checker().quantized_problem.return_value = None
        check("--quantize.emulate")
        if message is None:
            check()
            checker().quantized_problem.return_value = message = "the output is off"
        with pytest.raises(UserError, match=message):
            check()
