"""FSDP's real all-gathers and frees, in a model that shards both its blocks and their experts."""

import itertools
from unittest import mock

import pytest
from torch.distributed.fsdp._fully_shard import _fsdp_param_group as internals

from tests.support.jobs import flags, make_state, random_batch
from tests.support.ranks import on_ranks
from titanlite import load_config
from titanlite.train.passes import forward_backward
from titanlite.transforms.recompute import main_ffn

MODES = {
    **{mode: [f"--activation_checkpoint.mode={mode}"] for mode in ("none", "full")},
    **{
        option: [
            "--activation_checkpoint.mode=selective",
            f"--activation_checkpoint.selective_ac_option={option}",
        ]
        for option in ("2", "op", "experts")
    },
}


def record(words, plant):
    """Events are ("gather" or "free", the group's module, bytes), and one start of backward."""
    config = load_config(None, words)
    state = make_state(config)
    if plant:
        plant(list(state.model.blocks.values()))
    events, names = [], {}
    all_gather, to_sharded = internals.foreach_all_gather, internals.FSDPParamGroup._to_sharded
    unshard = internals.FSDPParamGroup.unshard

    def naming(group, *args, **kwargs):
        names[id(group.fsdp_params)] = group._module_fqn or "root"
        return unshard(group, *args, **kwargs)

    def gathering(parameters, *args):
        result = all_gather(parameters, *args)
        events.append(("gather", names[id(parameters)], result.all_gather_output.nbytes))
        return result

    def freeing(group):
        if group.is_unsharded:
            events.append(("free", names[id(group.fsdp_params)], 0))
        to_sharded(group)

    state.model.register_forward_hook(lambda *_: events.append(("backward", "", 0)))
    with (
        mock.patch.object(internals, "foreach_all_gather", gathering),
        mock.patch.multiple(internals.FSDPParamGroup, unshard=naming, _to_sharded=freeing),
    ):
        forward_backward(state, random_batch(config, state.world, 1), {})
    return events


def layer_of(name):
    return int(name.split(".")[1]) if name.startswith("layers.") else None


def check_order(events, layers):
    backward = [event[:2] for event in events[events.index(("backward", "", 0)) :]]
    gathered = [name for kind, name in backward if kind == "gather" and layer_of(name) is not None]
    assert len(set(gathered)) == len(gathered) == 2 * layers, "each group once"
    assert [layer_of(name) for name in gathered] == sorted([*range(layers)] * 2)[::-1], "last first"
    for name in gathered:
        # A group is first used once the stage after it is done, and that stage is then freed.
        later = {each for each in gathered if layer_of(each) == layer_of(name) + 1} or {"output"}
        first_free = min(backward.index(("free", each)) for each in later)
        assert backward.index(("gather", name)) < first_free, "ahead of its use"


def peak_bytes(events):
    held, peak = {}, 0
    for kind, name, size in events:
        if kind != "backward":
            held[name] = size
            peak = max(peak, sum(held.values()))
    assert not any(held.values()), "everything is freed"
    return peak


def trace(family, degree, mode, layers, plant=None):
    # With as many ranks as the degree, each would hold its experts whole and gather nothing.
    more = [f"--model.args.n_layers={layers}", f"--parallelism.expert_parallel_degree={degree}"]
    return on_ranks(2 * degree, record, flags(family, *more, *MODES[mode]), plant)[0]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    ("family", "degree"),
    [
        ("llama3", 1),
        ("deepseek_v3", 2),
        pytest.param("deepseek_v3", 1, marks=pytest.mark.slow),
        pytest.param("gpt_oss", 1, marks=pytest.mark.slow),
        pytest.param("gpt_oss", 2, marks=pytest.mark.slow),
    ],
)
def test_backward_gathers_each_group_once_in_order_and_memory_ignores_depth(family, degree, mode):
    shallow, deep = (trace(family, degree, mode, layers) for layers in (4, 8))
    check_order(shallow, 4)
    check_order(deep, 8)
    assert peak_bytes(shallow) == peak_bytes(deep) > 0


def prefetch_the_layer_just_finished(blocks):
    for earlier, later in itertools.pairwise(blocks):
        main_ffn(earlier).set_modules_to_backward_prefetch([main_ffn(later)])


def forget_the_experts(blocks):
    for earlier, later in itertools.pairwise(blocks):
        for module in (later, main_ffn(later)):
            module.set_modules_to_backward_prefetch([earlier])


def prefetch_everything(blocks):
    every = [module for block in blocks[-2::-1] for module in (block, main_ffn(block))]
    blocks[-1].set_modules_to_backward_prefetch(every)


@pytest.mark.parametrize(
    ("plant", "broken"),
    [
        (prefetch_the_layer_just_finished, "each group once"),
        (forget_the_experts, "last first|ahead"),
    ],
)
def test_a_planted_wrong_order_is_caught(plant, broken):
    with pytest.raises(AssertionError, match=broken):
        check_order(trace("deepseek_v3", 1, "full", 4, plant), 4)


def test_planted_memory_that_grows_with_depth_is_caught():
    shallow, deep = (trace("deepseek_v3", 1, "full", n, prefetch_everything) for n in (4, 12))
    assert peak_bytes(deep) > 2 * peak_bytes(shallow)
