"""What a model says of itself survives import, training and export, as transformers reads it."""

import json
import shutil
from pathlib import Path

import pytest
from transformers import AutoConfig, AutoTokenizer, GenerationConfig

from tests.support.hugging_face import exported, from_folder, random_model
from tests.support.runs import TEXT, command, train
from titanlite.checkpoint.metadata import read_metadata
from titanlite.checkpoint.weights import Checkpoint
from titanlite.data.tokenizer import Tiktoken, load_tokenizer
from titanlite.data.tokenizer_json import hugging_face_files

END = 256  # The byte tokenizer's end of text.
SAID = {
    "max_position_embeddings": 777,
    "bos_token_id": 3,
    "eos_token_id": [4, END],
    "pad_token_id": 5,
    "initializer_range": 0.041,
    "a_key_of_its_own": "kept",
}
GENERATION = {"eos_token_id": [4, 6, END], "do_sample": True, "temperature": 0.6, "top_p": 0.9}
TEMPLATE = "{% for m in messages %}«{{ m.content }}»\n{% endfor %}"


def save_tokenizer(folder, tokenizer=None, template=None):
    folder.mkdir(exist_ok=True)
    for name, text in hugging_face_files(tokenizer or load_tokenizer("bytes")).items():
        if name.startswith("tokenizer"):
            (folder / name).write_text(text)
    theirs = AutoTokenizer.from_pretrained(folder)
    theirs.chat_template = template
    theirs.save_pretrained(folder)
    return folder


def published(folder, template=TEMPLATE, generation=GENERATION, **said):
    model = random_model("llama", **SAID | said)
    model.generation_config = GenerationConfig(**generation)
    model.save_pretrained(folder)
    return save_tokenizer(folder, template=template)


def edit(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def train_from(source, run, *more):
    words = [f"--model.flavor={source}", f"--checkpoint.initial_load_path={source}"]
    return train(run, "--checkpoint.enable", *words, *more, family="llama3")


def assert_says_the_same(out):
    model = from_folder(out)
    assert {key: getattr(model.config, key) for key in SAID} == SAID
    assert {key: getattr(model.generation_config, key) for key in GENERATION} == GENERATION
    assert chat(out) == "«hi»\n"


def chat(folder, **options):
    messages = [{"role": "user", "content": "hi"}]
    tokenizer = AutoTokenizer.from_pretrained(folder)
    return tokenizer.apply_chat_template(messages, tokenize=False, **options)


def test_it_survives_an_export(tmp_path):
    assert_says_the_same(exported(published(tmp_path / "theirs"), tmp_path / "hf"))


def test_it_survives_a_resume_and_a_second_run_when_the_source_is_gone(tmp_path):
    source, run = published(tmp_path / "theirs"), tmp_path / "run"
    shape = f"--model.flavor={shutil.copy(source / 'config.json', tmp_path)}"
    train_from(source, run, shape)
    shutil.rmtree(source)
    train_from(source, run, shape, "--training.steps=4", "--checkpoint.last_save_in_hf")
    assert_says_the_same(run / "checkpoint/step-4-hf")
    train_from(run, tmp_path / "second", shape)
    assert_says_the_same(exported(tmp_path / "second", tmp_path / "hf"))


def test_it_survives_lora_and_a_peft_folder(tmp_path):
    source, run = published(tmp_path / "theirs"), tmp_path / "run"
    for steps in (2, 3):
        train_from(source, run, "--lora.rank=2", f"--training.steps={steps}")
    assert_says_the_same(exported(run, tmp_path / "merged"))
    assert_says_the_same(exported(exported(run, tmp_path / "peft", "--adapter"), tmp_path / "hf"))


def test_a_resumed_lora_run_remembers_its_longer_rows(tmp_path):
    source, run = published(tmp_path / "theirs", max_position_embeddings=8), tmp_path / "run"
    train_from(source, run, "--lora.rank=2", "--training.steps=2", "--training.seq_len=24")
    train_from(source, run, "--lora.rank=2", "--checkpoint.allow_new_data")
    assert config_of(exported(run, tmp_path / "hf"))["max_position_embeddings"] == 24


def test_a_new_model_states_the_longest_rows_that_it_was_trained_on(tmp_path):
    run, words = tmp_path / "run", ["--checkpoint.enable", "--checkpoint.allow_new_data"]
    for steps, seq_len, stated in [(1, 16, 16), (2, 24, 24), (3, 8, 24)]:
        train(run, *words, f"--training.steps={steps}", f"--training.seq_len={seq_len}")
        config = AutoConfig.from_pretrained(exported(run, tmp_path / f"hf{steps}"))
        assert (config.max_position_embeddings, config.eos_token_id) == (stated, END)


def test_a_checkpoint_of_the_first_release_states_its_rows_length():
    old = Path(__file__).parents[1] / "fixtures/v1/checkpoint/step-3"
    seq_len = json.loads((old / "state.json").read_text())["data"]["training.seq_len"]
    assert read_metadata(Checkpoint(old)).config == {"max_position_embeddings": seq_len}


@pytest.mark.parametrize("has_generation_config", [True, False])
def test_training_adds_its_longer_rows_and_its_end_of_text(tmp_path, has_generation_config):
    said = {"max_position_embeddings": 8, "eos_token_id": 4}
    source = published(tmp_path / "theirs", generation={"eos_token_id": 4}, **said)
    if not has_generation_config:
        (source / "generation_config.json").unlink()
    train_from(source, tmp_path / "run")
    model = from_folder(exported(tmp_path / "run", tmp_path / "hf"))
    assert model.config.max_position_embeddings == 16
    assert model.generation_config.eos_token_id == [4, END]


def test_what_is_no_longer_true_is_not_kept(tmp_path):
    source = published(tmp_path / "theirs")
    code = {"AutoModelForCausalLM": "modeling.Own"}
    edit(source / "config.json", auto_map=code, layer_types=["full_attention"] * 2)
    edit(source / "config.json", quantization_config={"quant_method": "fp8"})
    config = config_of(exported(source, tmp_path / "same"))
    assert not config.keys() & {"auto_map", "quantization_config", "rope_parameters"}
    train_from(source, tmp_path / "run", "--model.args.n_layers=1", "--model.args.rope_theta=99")
    config = from_folder(exported(tmp_path / "run", tmp_path / "hf")).config
    assert config.rope_parameters["rope_theta"] == 99 and not hasattr(config, "layer_types")
    assert (config.max_position_embeddings, config.pad_token_id) == (777, 5)


def test_ids_and_template_are_not_kept_for_a_tokenizer_with_other_ids(tmp_path):
    source = published(tmp_path / "theirs")
    backwards = {bytes([n]): 256 - n for n in range(256)}
    other = save_tokenizer(tmp_path / "other", Tiktoken(".", backwards, {"<|endoftext|>": 0}))
    words = f"--model.hf_assets_path={other}", "--checkpoint.allow_new_tokenizer"
    said = train_from(source, tmp_path / "run", *words)
    assert "does not keep its token ids" in said.err
    model = from_folder(out := exported(tmp_path / "run", tmp_path / "hf"))
    assert (model.config.eos_token_id, model.config.pad_token_id) == (0, None)
    assert (model.generation_config.eos_token_id, model.generation_config.top_p) == (0, 0.9)
    assert AutoTokenizer.from_pretrained(out).chat_template is None


def test_the_templates_of_the_jobs_tokenizer_win_and_keep_their_names(tmp_path):
    own = save_tokenizer(tmp_path / "own", template={"default": "plain", "tool_use": "tools"})
    train_from(published(tmp_path / "theirs"), tmp_path / "run", f"--model.hf_assets_path={own}")
    out = exported(tmp_path / "run", tmp_path / "hf")
    assert (chat(out), chat(out, chat_template="tool_use")) == ("plain", "tools")


@pytest.mark.parametrize("file", ["config.json", "generation_config.json"])
def test_generate_stops_at_any_stop_id(tmp_path, file):
    source = tmp_path / "theirs"
    model = random_model("llama")
    model.lm_head.weight.data[:33] = model.lm_head.weight.data[127:] = 0  # It prints only ASCII.
    model.save_pretrained(source)
    save_tokenizer(source)
    words = "generate", source, f"--prompt={TEXT[:9]}", "--temperature=0", "--max-new-tokens=12"
    whole = command(*words).out
    stop = next(letter for letter in whole if letter not in whole[:2])
    edit(source / file, eos_token_id=[1, ord(stop), 2])
    assert len(whole) == 13 and command(*words).out == whole.partition(stop)[0] + "\n" != whole


@pytest.mark.parametrize(
    ("file", "key", "value"),
    [
        ("generation_config.json", "eos_token_id", "</s>"),
        ("config.json", "pad_token_id", [[1]]),
        ("config.json", "max_position_embeddings", "8k"),
    ],
)
def test_a_value_of_the_wrong_kind_is_named(tmp_path, file, key, value):
    edit(published(tmp_path / "theirs") / file, **{key: value})
    said = command("export", tmp_path / "theirs", tmp_path / "hf")
    assert f"{file}: {key} is {value!r}" in said.err
    assert said.status == (2 if file == "config.json" else 0)
