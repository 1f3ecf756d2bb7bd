"""The z-loss, multi-token prediction, masks and the batch's balancing, against plain autograd."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from transformers.modeling_layers import MtpModel

from tests.support import layouts
from tests.support.hugging_face import FAMILY_OF, random_model
from tests.support.jobs import flags, make_state, observe, random_batch, relative_gap
from tests.support.models import one_rank
from titanlite import load_config
from titanlite.checkpoint.weights import HuggingFace
from titanlite.data.loader import Batch, to_microbatch
from titanlite.data.marks import UNCOUNTED
from titanlite.train.passes import forward_backward
from titanlite.train.step import train_step

DEPTHS, Z, MTP, EOS = 2, 0.02, 0.4, 7


def with_mtp(model_type):
    main = random_model(model_type)
    main.config.num_mtp_layers = DEPTHS
    for key in ("layer_types", "mlp_layer_types"):
        if types := getattr(main.config, key, None):
            setattr(main.config, f"mtp_{key}", types[-1:] * DEPTHS)
    mtp = MtpModel(main, DEPTHS).eval()
    generator = torch.Generator().manual_seed(2)
    for name, tensor in mtp.layers.state_dict().items():
        tensor.normal_(1.0 if "norm" in name else 0.0, 0.15, generator=generator)
    return main, mtp


def saved(main, mtp, folder, gradients=False):
    """Store the weights or their gradients under DeepSeek's names, and open them."""
    tensors = main.state_dict(keep_vars=True)
    for name, tensor in mtp.layers.state_dict(keep_vars=True).items():
        depth, rest = (
            name.replace("mtp_block.", "").replace("post_norm", "shared_head.norm").split(".", 1)
        )
        tensors[f"model.layers.{2 + int(depth)}.{rest}"] = tensor
    values = {k: t.grad if gradients and t.grad is not None else t for k, t in tensors.items()}
    main.config.save_pretrained(folder)
    save_file({k: t.detach().contiguous() for k, t in values.items()}, folder / "model.safetensors")
    return HuggingFace(folder)


def their_losses(main, mtp, rows, counts, masks_documents):
    """One document at a time, from whole logits."""
    language, squares, deeper = [], [], [[] for _ in range(DEPTHS)]
    for row, counted in zip(torch.from_numpy(rows), torch.from_numpy(counts), strict=True):
        ends = [at + 1 for at in range(len(row) - 2) if masks_documents and row[at] == EOS]
        for start, stop in zip([0, *ends], [*ends, len(row) - 1], strict=True):
            tokens, labels = row[None, start:stop], row[start + 1 : stop + 1]
            keep = counted[start + 1 : stop + 1]
            hidden = main.model(tokens).last_hidden_state
            logits = main.lm_head(hidden[0])
            language.append(F.cross_entropy(logits, labels, reduction="none")[keep])
            squares.append(logits.logsumexp(-1).square()[keep])
            for k in range(1, min(DEPTHS + 1, stop - start)):
                positions = torch.arange(stop - start - k)[None]
                hidden = mtp.forward_layer(k - 1, hidden[:, :-1], positions, None, tokens[:, k:])
                losses = F.cross_entropy(main.lm_head(hidden[0]), labels[k:], reduction="none")
                deeper[k - 1].append(losses[keep[k:]])
    of_depths = torch.stack([torch.cat(each).mean() for each in deeper])
    return torch.cat(language).mean(), torch.cat(squares).mean(), of_depths.mean()


@pytest.mark.parametrize(
    ("model_type", "masks_documents", "masks_labels", "kernel"),
    [
        ("deepseek_v3", True, True, "torch"),
        ("deepseek_v3", False, False, "reference"),
        ("llama", False, True, "torch"),
        ("qwen3_moe", True, False, "torch"),
        ("gpt_oss", True, True, "torch"),
    ],
)
def test_losses_and_raw_gradients_are_those_of_transformers(
    model_type, masks_documents, masks_labels, kernel, tmp_path
):
    main, mtp = with_mtp(model_type)
    generator = np.random.default_rng(0)
    rows = generator.integers(8, 256, (4, 17))
    rows[generator.random(rows.shape) < 0.15] = EOS
    counts = (
        (generator.random(rows.shape) < [[0.2], [0.5], [0.9], [1]])
        | (rows == EOS)
        | (not masks_labels)
    )
    language, z, deeper = their_losses(main, mtp, rows, counts, masks_documents)
    (language + Z * z + MTP * deeper).backward()

    weights = saved(main, mtp, tmp_path / "weights")
    settings = {
        "model.name": FAMILY_OF.get(model_type, model_type),
        "model.flavor": weights.path,
        "model.args.mtp_layers": DEPTHS,
        "model.args.mask_documents": masks_documents,
        "training.z_loss_coeff": Z,
        "training.mtp_loss_coeff": MTP,
        "training.workspace_mib": 0.01,
        "moe.aux_loss_coeff": 0,
        "kernels.loss": kernel,
    }
    marked = np.where(counts, rows, rows | UNCOUNTED)
    parts = [to_microbatch(each, EOS if masks_documents else None) for each in np.split(marked, 2)]
    with one_rank():
        state = make_state(load_config(None, [f"--{k}={v}" for k, v in settings.items()]))
        weights.load_into(state.model)
        stats = forward_backward(state, Batch(parts, 4, 64, 1, masks_labels), {}).read()

    assert stats.loss == pytest.approx(language.item(), rel=1e-5)
    assert stats.named == pytest.approx(
        {"output_z_loss": z.item(), "mtp_loss": deeper.item()}, rel=1e-5
    )
    assert stats.loss_tokens == counts[:, 1:].sum()
    expected = saved(main, mtp, tmp_path / "gradients", gradients=True)
    for name, weight in state.model.named_parameters():
        theirs = expected.read(name, weight.shape, tuple(slice(0, n) for n in weight.shape))
        assert relative_gap(weight.grad, theirs) < 1e-5, name


@pytest.mark.parametrize(
    ("family", "ranks", "names"),
    [("gpt_oss", 1, "tied"), ("deepseek_v3", 2, "expert rounds")],
)
def test_with_a_coefficient_of_0_the_main_loss_keeps_its_bits(family, ranks, names):
    words = [*layouts.words(family, names), "--training.max_norm=0.05"]
    plain = observe(ranks, words, 4)
    off = "--model.args.mtp_layers=2", "--training.mtp_loss_coeff=0", "--training.z_loss_coeff=0"
    with_layers = observe(ranks, [*words, *off], 4)
    layouts.assert_same_bits(with_layers, plain)
    assert with_layers.reports[-1].named["mtp_loss"] > 5


def test_the_batchs_balancing_loss_takes_the_load_of_the_step_before():
    words = "--moe.aux_loss_scope=global_batch", "--training.local_batch_size=4"
    config, scores = load_config(None, flags("qwen3", *words, "--model.args.n_layers=1")), []
    with one_rank():
        state = make_state(config)
        first = train_step(state, random_batch(config, state.world, 1), 0.01, {})
        gate = state.model.routers[0].gate
        gate.register_forward_hook(lambda _, __, logits: scores.append(logits.detach().softmax(-1)))
        second = train_step(state, random_batch(config, state.world, 2), 0.01, {})
    shares, probabilities = (
        first.expert_load[0] / first.expert_load.sum(),
        torch.cat(scores).mean((0, 1)),
    )
    expected = len(shares) * (shares * probabilities.numpy()).sum()
    assert first.named["aux_loss"] == pytest.approx(1, rel=1e-6)
    assert (
        second.named["aux_loss"] == pytest.approx(expected, rel=1e-6) != pytest.approx(1, rel=1e-4)
    )
