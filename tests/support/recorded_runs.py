"""Run folders with made-up metrics, in the form that training writes."""

import json

import tomli_w

from titanlite.config import keys


def write_run(folder, losses, settings=None, facts=None, validation=None, more=None):
    """`more` has further metrics for some steps. A step has 100 tokens, and takes half a second."""
    folder.mkdir(parents=True)
    settings = {"training.steps": len(losses), "validation.dataset": "holdout"} | (settings or {})
    (folder / "config.toml").write_text(tomli_w.dumps(keys.nest(settings)))
    known = {"format_version": 1, "data_fingerprint": "a", "tokenizer_fingerprint": "b"}
    (folder / "run.json").write_text(json.dumps(known | (facts or {})))
    with (folder / "metrics.jsonl").open("w") as file:
        for step, loss in enumerate(losses, 1):
            line = {"step": step, "loss": loss, "grad_norm": 1.0, "lr": 0.1, "tokens": 100 * step}
            line |= {"warmup": step < 3, "skipped": loss is None, "step_s": 0.5, "tflops": 2e-9}
            line |= {"tokens_per_s": 1.0 if step < 3 else 200.0, "peak_memory_gib": min(step, 5)}
            if step == len(losses) and validation is not None:
                line["validation_loss"] = validation
            print(json.dumps(line | (more or {}).get(step, {})), file=file)
    return folder
