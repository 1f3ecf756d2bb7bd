"""Checkpoints that torchtitan's releases wrote, against the logits that they gave."""

import json
import re
import shutil
import tarfile
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file
from torch.testing import assert_close

from tests.support.jobs import metrics
from tests.support.runs import command, job
from titanlite import load_config, load_model
from titanlite.checkpoint.dcp import DcpTensors
from titanlite.checkpoint.find import find_model, open_model
from titanlite.checkpoint.torchtitan_numerics import differences
from titanlite.errors import UserError
from titanlite.models import resolve
from titanlite.nn.decoder import meta_decoder
from titanlite.tools.model import load

FIXTURES = Path(__file__).parents[1] / "fixtures" / "torchtitan"
MODELS = json.loads((FIXTURES / "models.json").read_text())
RELEASES = ["0.2", "0.3", "0.4"]
STEP = "checkpoint/step-10"
WITHOUT_BIAS = [("0.2", "gpt_oss", "hf"), ("0.3", "qwen3_moe", "hf")]
WITHOUT_EXPERTS = ("0.3", "gpt_oss", "hf")
WHOLE = [
    (release, name, form)
    for release in RELEASES
    for name in MODELS
    for form in ("dcp", "hf")
    if (release, name, form) not in [*WITHOUT_BIAS, WITHOUT_EXPERTS]
]

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("torchtitan")
    for file in FIXTURES.glob("*.tar.xz"):
        with tarfile.open(file) as archive:
            archive.extractall(folder, filter="data")
    return folder


def model_flags(name):
    family, flavor, sizes = MODELS[name]
    sized = [f"--model.args.{key}={value}" for key, value in sizes.items()]
    return [f"--model.name={family}", f"--model.flavor={flavor}", *sized]


def open_as(path, name, *more):
    """Return the weights as a job with these flags opens them, and what the job says of them."""
    config = load_config(None, [*model_flags(name), *more])
    family, model = resolve(config)
    source = open_model(find_model(str(path)), (family, model))
    return source, differences(source, family, model, config)


def advised(notes, release):
    """The flags that a user would take from the messages, knowing which release trained the model."""
    meant = [note for note in notes if re.search(rf"torchtitan [\d. or]*{release}[ ,]", note)]
    return [flag for note in meant for flag in re.findall(r"--model\S+", note)]


def logits_error(source, saved, release, name):
    expected = load_file(saved / release / "logits.safetensors")
    with torch.no_grad():
        logits = load(source, torch.float32, "cpu")(expected["tokens"][None])[0, :, :16]
    return ((logits - expected[name]).abs().max() / expected[name].abs().max()).item()


def resave(source, target, change):
    tensors = DcpTensors(source)
    state = {n: tensors.read(n, tuple(map(slice, [0] * 4, s))) for n, s in tensors.shapes.items()}
    dcp.save(change(state), checkpoint_id=target, no_dist=True)
    return target


@pytest.mark.parametrize(("release", "name", "form"), WHOLE)
def test_the_advised_settings_give_torchtitans_logits(saved, caplog, release, name, form):
    path = saved / release / name / form
    flags = advised(open_as(path, name)[1], release)
    source, notes = open_as(path, name, *flags)
    assert logits_error(source, saved, release, name) < 5e-5
    assert not advised(notes, release)
    assert not caplog.records


@pytest.mark.parametrize(
    ("release", "needed"),
    [
        ("0.2", ["rope_scaling=none"]),
        ("0.3", []),
        ("0.4", ["norm_eps=1e-06", "score_func=sigmoid", "route_norm=true"]),
    ],
)
def test_each_setting_that_is_advised_for_deepseek_is_needed(saved, release, needed):
    name = "deepseek_16b"
    path = saved / release / name / "dcp"
    flags = advised(open_as(path, name)[1], release)
    assert sorted(flags) == sorted(f"--model.args.{setting}" for setting in needed)
    for left_out in flags:
        source, _ = open_as(path, name, *(flag for flag in flags if flag != left_out))
        assert logits_error(source, saved, release, name) > 1e-3


@pytest.mark.parametrize(
    ("release", "name", "flags", "said"),
    [
        ("0.2", "llama3", [], None),
        ("0.2", "llama3", ["--model.args.rope_theta=1e4"], "--model.args.rope_theta=500000.0"),
        ("0.3", "llama3", [], "--model.args.mask_documents=true"),
        ("0.2", "qwen3", ["--model.args.tie_embeddings=false"], "tie_embeddings=true"),
        ("0.2", "qwen3_moe", [], None),
        ("0.2", "gpt_oss", [], "--moe.bias_update_rate=0.001"),
        ("0.3", "deepseek_671b", ["--model.args.score_func=softmax"], "No setting matches"),
        ("0.2", "deepseek_671b", [], "--model.args.num_limited_groups=8"),
        ("0.3", "deepseek_16b", ["--model.args.rope_scaling=none"], "rope_scaling=yarn"),
        (
            "0.2",
            "deepseek_16b",
            ["--model.args.rope_scaling=none", "--training.seq_len=8192"],
            "rope_scaling=yarn",
        ),
    ],
)
def test_a_difference_is_named_and_an_equal_model_gets_no_message(
    saved, release, name, flags, said
):
    _, notes = open_as(saved / release / name / "dcp", name, *flags)
    assert any(said in note for note in notes) if said else not notes


LLAMA_1B = {"dim": 2048, "n_layers": 16}


@pytest.mark.parametrize(
    ("release", "name", "flavor", "changes", "advice"),
    [
        ("0.4", "deepseek_16b", "236B", {}, "norm_eps = 1e-06"),
        ("0.3", "deepseek_16b", "16B", {"top_k": 2, "mscale": 1.0}, "top_k = 6, mscale = 0.7"),
        ("0.3", "llama3", "8B", LLAMA_1B | {"rope_factor": 32.0}, "rope_factor = 8.0"),
        ("0.4", "llama3", "8B", LLAMA_1B, "rope_factor = 32.0"),
    ],
)
def test_a_full_size_model_is_compared_with_torchtitans_flavor_of_that_size(
    saved, release, name, flavor, changes, advice
):
    source, _ = open_as(saved / release / name / "dcp", name)
    model = source.family.flavors[flavor].model_copy(update=changes)
    assert differences(source, source.family, model, None)[0].endswith(f"with {advice}")


@pytest.mark.parametrize(("release", "name", "form"), WITHOUT_BIAS)
def test_a_balancing_bias_that_torchtitan_left_out_is_named(saved, release, name, form):
    source, notes = open_as(saved / release / name / form, name)
    assert any(f"torchtitan {release} trains a balancing bias" in note for note in notes)
    ours = load(source, torch.float32, "cpu").state_dict()
    with_bias = load(open_as(saved / release / name / "dcp", name)[0], torch.float32, "cpu")
    for key, tensor in with_bias.state_dict().items():
        assert torch.equal(ours[key], tensor) != key.endswith("expert_bias"), key


@pytest.mark.parametrize(
    "path", ["0.2/llama3/dcp", "0.4/llama3/dcp", "0.4/gpt_oss/dcp", "0.2/gpt_oss/hf_by_index"]
)
def test_any_region_of_a_tensor_is_that_part_of_the_whole(saved, path):
    source, _ = open_as(saved / path, path.split("/")[1])
    for name, tensor in meta_decoder(source.config).state_dict().items():
        shape = tuple(tensor.shape)
        whole = source.read(name, shape, tuple(slice(0, size) for size in shape))
        for start, stop in [(0, 2), (1, 4), (3, 5)]:
            region = tuple(slice(size * start // 5, -(-size * stop // 5)) for size in shape)
            assert torch.equal(source.read(name, shape, region), whole[region]), name


def test_the_ranks_pieces_are_read_where_torchtitan_joined_them_wrongly(saved, tmp_path, caplog):
    good, bad = (open_as(saved / "0.2/gpt_oss" / f, "gpt_oss")[0] for f in ("hf", "hf_by_index"))
    assert "sharded/ is read" in caplog.text
    assert_close(*(load(s, torch.float32, "cpu").state_dict() for s in (bad, good)), rtol=0, atol=0)
    broken = shutil.copytree(bad.path, tmp_path / "broken")
    min((broken / "sharded").iterdir()).unlink()
    with pytest.raises(UserError, match=r"holds only a part|does not fit"):
        load(open_as(broken, "gpt_oss")[0], torch.float32, "cpu")


def test_a_float8_runs_master_weights_are_read_from_inside_their_wrappers(saved):
    wrapped, plain = saved / "0.2/llama3/float8", saved / "0.2/llama3/dcp"
    assert b"torchao.float8" in (wrapped / STEP / "__0_0.distcp").read_bytes()
    known = torch.serialization.get_safe_globals()
    without_torchao = [each for each in known if "torchao" not in getattr(each, "__module__", "")]
    try:
        for allowed in (without_torchao, known):
            torch.serialization.clear_safe_globals()
            torch.serialization.add_safe_globals(allowed)
            models = [load(open_as(p, "llama3")[0], torch.float32, "cpu") for p in (wrapped, plain)]
            assert_close(*(model.state_dict() for model in models), rtol=0, atol=0)
    finally:
        torch.serialization.add_safe_globals(known)


def test_every_kind_of_tensor_that_is_left_out_is_named(saved, tmp_path, caplog):
    extra = [f"ema.state.layers.{n}.w{m}" for n in range(2) for m in range(9)]
    extra += ["mtp_layers.0.enorm.weight", "layers.1.attention.gate.weight"]
    more = dict.fromkeys([*extra, "optimizer.state.norm.weight.exp_avg"], torch.ones(1))
    path = resave(saved / "0.4/qwen3/dcp" / STEP, tmp_path / "step", lambda state: state | more)
    load(open_as(path, "qwen3")[0], torch.float32, "cpu")
    warning = caplog.messages[-1]
    assert "20 tensor(s)" in warning
    assert all(name in warning for name in (extra[0], *extra[-2:]))


def test_what_cannot_be_loaded_whole_is_refused_with_its_cause(saved, tmp_path):
    adapter = {"layers.0.attention.wo.lora_a.weight": torch.ones(2, 16)}
    resave(saved / "0.3/llama3/dcp" / STEP, tmp_path / "lora", lambda state: state | adapter)
    (tmp_path / "pickled").mkdir()
    (tmp_path / "pickled/metadata.pkl").touch()
    for path, name, flags, said in [
        (saved.joinpath(*WITHOUT_EXPERTS), "gpt_oss", [], "no experts.*earlier step"),
        (tmp_path / "lora", "llama3", [], "LoRA adapters"),
        (tmp_path / "pickled", "llama3", [], "TorchCheckpointingManager"),
        (saved / "0.4/qwen3/hf", "qwen3", ["tie_embeddings=false"], "tie_embeddings = true"),
        (saved / "0.4/llama3/dcp", "llama3", ["tie_embeddings=true"], "tie_embeddings = false"),
        (saved / "0.4/llama3/hf", "llama3", ["tie_embeddings=true"], "tie_embeddings = false"),
        (saved / "0.4/llama3/dcp", "llama3", ["n_kv_heads=1"], r"wqkv.weight is \[32, 16\]"),
    ]:
        with pytest.raises(UserError, match=said):
            source, _ = open_as(path, name, *(f"--model.args.{flag}" for flag in flags))
            load(source, torch.float32, "cpu")


def test_a_step_whose_save_did_not_finish_is_skipped(saved, tmp_path, caplog):
    run = shutil.copytree(saved / "0.4/llama3/dcp", tmp_path / "run")
    (shutil.copytree(run / STEP, run / "checkpoint/step-20") / ".metadata").unlink()
    assert find_model(str(run)) == run / STEP
    assert "step-20 is skipped" in caplog.text


@pytest.mark.parametrize("form", ["dcp", "hf"])
def test_a_job_trains_from_it_and_its_config_then_opens_it_alone(saved, tmp_path, form):
    name = "deepseek_671b"
    theirs = shutil.copytree(saved / "0.2" / name / form, tmp_path / "theirs")
    words = [*model_flags(name), f"--checkpoint.initial_load_path={theirs}", "--checkpoint.enable"]
    words += ["--checkpoint.last_save_in_hf", "--model.hf_assets_path=bytes"]
    said = command("train", *job(tmp_path / "run", *words, family="deepseek_v3"))
    assert said.status == 0, said.err
    assert "--model.args.rope_scaling=none" in said.out + said.err
    assert len(metrics(tmp_path / "run"))

    with pytest.raises(UserError, match=r"put its config\.json"):
        load_model(theirs)
    exported = next((tmp_path / "run").rglob("config.json")).parent
    for file in [exported / "config.json", *exported.glob("tokenizer*")]:
        shutil.copy(file, theirs / STEP)
    said = command("export", theirs, tmp_path / "out")
    assert said.status == 0, said.err
    assert "make config.json describe a model with rope_scaling = none" in said.out + said.err
    config = json.loads((exported / "config.json").read_text())
    plain = {"rope_scaling": None, "rope_parameters": None, "rope_theta": 10000.0}
    (theirs / STEP / "config.json").write_text(json.dumps(config | plain))
    assert logits_error(open_model(theirs / STEP), saved, "0.2", name) < 5e-5
