import pytest

from tests.support.jobs import MOE_FAMILIES, assert_same_training, flags, observe


@pytest.mark.parametrize("dispatch", ["static", "exact"])
@pytest.mark.parametrize(("degree", "replicas"), [(2, 1), (4, 1), (2, 2)])
@pytest.mark.parametrize("family", MOE_FAMILIES[:2])
def test_split_experts_train_as_one_process_does(family, degree, replicas, dispatch):
    layout = [
        f"--parallelism.expert_parallel_degree={degree}",
        f"--parallelism.data_parallel_replicate_degree={replicas}",
        f"--parallelism.expert_dispatch={dispatch}",
        "--parallelism.expert_capacity_factor=4",
        "--activation_checkpoint.mode=selective",
        f"--activation_checkpoint.selective_ac_option={'op' if degree == 2 else 1}",
    ]
    assert_same_training(observe(4, flags(family, *layout), 2), observe(1, flags(family), 2))
