import pytest

from tests.support.jobs import assert_same_training, flags, observe

P = "--parallelism."


@pytest.mark.parametrize(
    "family,ranks,words",
    [
        ("gpt_oss", 4, f"{P}tensor_parallel_degree=2 {P}context_parallel_degree=2"),
        ("deepseek_v3", 4, f"{P}tensor_parallel_degree=2 {P}expert_parallel_degree=2"),
        ("llama3", 4, f"{P}pipeline_parallel_degree=2"),
        (
            "qwen3",
            4,
            f"{P}pipeline_parallel_degree=2 {P}tensor_parallel_degree=2 "
            f"{P}pipeline_parallel_schedule=Interleaved1F1B",
        ),
    ],
)
def test_l(family, ranks, words):
    base = flags(
        family,
        "--model.args.n_layers=4",
        "--model.args.mask_documents=true",
        f"--model.args.tie_embeddings={family == 'qwen3'}",
        f"{P}expert_capacity_factor=4",
    )
    assert_same_training(observe(ranks, base + words.split(), 2), observe(1, base, 2))
