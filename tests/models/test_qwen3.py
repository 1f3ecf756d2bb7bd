import pytest
import torch
import torch.nn.functional as F
import transformers

from tests.support.hugging_face import TOKENS, random_model
from tests.support.jobs import relative_gap
from titanlite import load_model
from titanlite.models import qwen3
from titanlite.nn.cost import cost


@pytest.mark.parametrize(
    ("model_type", "changes"),
    [
        ("qwen3", {"tie_word_embeddings": True}),
        ("qwen3_moe", {"norm_topk_prob": True}),
        ("qwen3_moe", {"norm_topk_prob": False}),
    ],
)
def test_gradients_match_transformers(tmp_path, model_type, changes):
    theirs = random_model(model_type, **changes)
    theirs.save_pretrained(tmp_path / "weights")
    ours, tokens, labels = load_model(tmp_path / "weights"), TOKENS[:, :-1], TOKENS[:, 1:]
    ours(tokens, labels).backward()
    F.cross_entropy(theirs(tokens).logits.mT, labels, reduction="sum").backward()
    for parameter in theirs.parameters():
        parameter.data = parameter.grad
    theirs.save_pretrained(tmp_path / "gradients")
    expected = load_model(tmp_path / "gradients").state_dict()
    for name, parameter in ours.named_parameters():
        assert relative_gap(parameter.grad, expected[name]) < 1e-4, name


@pytest.mark.parametrize(
    ("flavor", "parameters"),
    [
        ("0.6B", 596_049_920),
        ("1.7B", 1_720_574_976),
        ("4B", 4_022_468_096),
        ("8B", 8_190_735_360),
        ("14B", 14_768_307_200),
        ("32B", 32_762_123_264),
        ("30B-A3B", 30_532_122_624),
        ("235B-A22B", 235_093_634_560),
    ],
)
def test_flavors_have_the_released_sizes(flavor, parameters):
    shape = qwen3.FLAVORS[flavor]
    with torch.device("meta"):
        config = transformers.AutoConfig.for_model(**qwen3.to_hf(shape))
        theirs = transformers.AutoModelForCausalLM.from_config(config)
    assert cost(shape, 1).parameters == theirs.num_parameters() == parameters
