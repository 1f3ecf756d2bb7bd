"""`titanlite compare`: are two runs the same, and if not, where do they part?"""

import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from titanlite.config import keys
from titanlite.errors import UserError
from titanlite.metrics.reading import read_facts, read_settings
from titanlite.tools.differences import Differences

SAME, DIFFERENT = 0, 1
COMPARED = ("loss", "grad_norm")
VALIDATION = "validation_loss"
NAMES_SHOWN = 8
FACTS = (
    "versions",
    "layout",
    "microbatch",
    "kernels",
    "threads",
    "data_fingerprint",
    "data_fingerprint_version",
)


@dataclass(frozen=True)
class RunRecords:
    folder: Path
    settings: dict[str, Any]
    steps: dict[int, dict[str, float]]
    skipped: set[int]


def compare(folder_a: Path, folder_b: Path, rtol: float | None, plot: Path | None) -> int:
    """Print the comparison and return its exit status. Runs that cannot be compared raise."""
    if rtol is not None and not 0 <= rtol < math.inf:
        raise UserError(f"--rtol {rtol} should be 0 or more.")
    a, b = _read_run(folder_a), _read_run(folder_b)
    differences = Differences(a.settings, b.settings)
    print(f"A: {a.folder} ({len(a.steps)} steps)\nB: {b.folder} ({len(b.steps)} steps)")
    print(*differences.lines(), sep="\n")

    shared = sorted(a.steps.keys() & b.steps.keys())
    if not shared:
        raise UserError(f"{a.folder} and {b.folder} have no step in common.")
    if plot is not None:
        _plot(a, b, shared, plot)
    compared = (*COMPARED, VALIDATION) if differences.should_validate_alike else COMPARED
    # Exact sums leave even a skipped step the same checksums, and it has the same NaNs.
    skipped = a.skipped & b.skipped if differences.invariant else set()
    if skipped:
        print(f"Both runs skipped {len(skipped)} step(s), first step {min(skipped)}.")
    for step in skipped:
        for key in COMPARED:
            if math.isnan(a.steps[step][key]) and math.isnan(b.steps[step][key]):
                a.steps[step][key] = b.steps[step][key] = 0.0
    gaps = [*_gaps(a, b, shared, compared, rtol or 0), *_gradients(a, b, rtol, skipped)]
    findings = [*_missing_steps(a, b), *gaps]
    for finding in findings:
        print(finding)
    loss_gaps = {step: _gap(a.steps[step]["loss"], b.steps[step]["loss"]) for step in shared}
    worst = max(shared, key=lambda step: loss_gaps[step])
    if loss_gaps[worst]:
        print(f"Largest loss gap: {loss_gaps[worst]:.3g} (relative) at step {worst}.")
    if gaps and differences.should_agree:
        print(
            "No setting explains that. These are the settings of each run's last launch: if its "
            "earlier ones had the same, suspect the code, a plug-in or a card."
        )
    how = "bit for bit" if rtol is None else f"within {rtol:g}"
    if findings and not gaps:
        print(f"The {len(shared)} steps that both have agree {how}.")
    print("The runs differ." if findings else f"The runs agree {how} over {len(shared)} steps.")
    return DIFFERENT if findings else SAME


def _gap(a: float, b: float) -> float:
    """Return the relative difference. Anything that is not finite differs from everything."""
    if not (math.isfinite(a) and math.isfinite(b)):
        return math.inf
    return abs(a - b) / max(abs(a), abs(b)) if a != b else 0.0


def _missing_steps(a: RunRecords, b: RunRecords) -> Iterator[str]:
    present = a.steps.keys() | b.steps.keys()
    for name, run in (("A", a), ("B", b)):
        expected = max(present) - min(present) + 1
        if len(run.steps) < expected:
            first = next(s for s in range(min(present), max(present) + 1) if s not in run.steps)
            yield f"{name} lacks {expected - len(run.steps)} step(s), first step {first}."


def _gaps(
    a: RunRecords, b: RunRecords, shared: list[int], compared: Sequence[str], rtol: float
) -> Iterator[str]:
    for step in shared:
        ours, theirs = a.steps[step], b.steps[step]
        values = {
            key: (ours[key], theirs[key]) for key in compared if key in ours and key in theirs
        }
        if apart := [f"{key} {x!r} | {y!r}" for key, (x, y) in values.items() if _gap(x, y) > rtol]:
            yield f"First difference at step {step}: {', '.join(apart)}."
            return


def _gradients(
    a: RunRecords, b: RunRecords, rtol: float | None, skipped: set[int]
) -> Iterator[str]:
    """Name the parameters whose gradients differ first, if both runs were deterministic."""
    files = [run.folder / "gradients.jsonl" for run in (a, b)]
    if not all(file.exists() for file in files):
        return
    lines_a, lines_b = (_lines(file) for file in files)
    line_b = next(lines_b, None)
    for line_a in lines_a:
        while line_b is not None and line_b["step"] < line_a["step"]:
            line_b = next(lines_b, None)
        if line_b is None or line_b["step"] != line_a["step"]:
            continue
        ours, theirs = line_a.get("gradients", {}), line_b.get("gradients", {})
        # With a tolerance, a gradient that is zero but for rounding must not decide the result.
        floor = 1e-4 * math.hypot(*(norm or 0 for norm, _ in ours.values()))
        gaps = {}
        for name in ours | theirs:
            norm_a, bits_a = ours.get(name, (None, None))
            norm_b, bits_b = theirs.get(name, (None, None))
            if line_a["step"] in skipped and norm_a is norm_b is None:
                norm_a = norm_b = 0.0
            gap = _gap(_number(norm_a) + floor, _number(norm_b) + floor)
            if gap > (rtol or 0) or (rtol is None and bits_a != bits_b):
                gaps[name] = gap
        if gaps:
            worst = sorted(gaps, key=lambda name: -gaps[name])[:NAMES_SHOWN]
            yield (
                f"Gradients first differ at step {line_a['step']}, in {len(gaps)} of {len(ours | theirs)} "
                f"parameters. Backward reaches {list(gaps)[-1]} first. By the gap in their norms:"
                + "".join(f"\n  {name}: {gaps[name]:.3g}" for name in worst)
            )
            return


def _number(value: Any) -> float:
    return float(value) if isinstance(value, int | float) else math.nan


def _lines(file: Path) -> Iterator[dict[str, Any]]:
    with file.open(encoding="utf-8-sig", errors="replace") as stream:
        for number, text in enumerate(stream, 1):
            if not text.strip():
                continue
            try:
                line = json.loads(text)
                line["step"] = int(line["step"])
            except (ValueError, KeyError, TypeError):
                raise UserError(
                    f"{file}, line {number}: not a step's record. Is it cut off?"
                ) from None
            yield line


def _read_run(path: Path) -> RunRecords:
    folder, file = (path.parent, path) if path.is_file() else (path, path / "metrics.jsonl")
    if not file.is_file():
        raise UserError(f"{path} has no metrics.jsonl. Give a run's job.dump_folder.")
    steps, skipped = {}, set()
    for line in _lines(file):
        if line["step"] in steps:
            raise UserError(f"{file} has step {line['step']} twice, so it is not one run.")
        steps[line["step"]] = {key: _number(line.get(key)) for key in COMPARED}
        if line.get("skipped"):
            skipped.add(line["step"])
        if VALIDATION in line:
            steps[line["step"]][VALIDATION] = _number(line[VALIDATION])
    if not steps:
        raise UserError(f"{file} is empty: the run took no step.")
    settings = read_settings(folder)
    settings.pop("job.dump_folder", None)
    if facts := read_facts(folder):
        settings |= keys.flatten({key: facts[key] for key in FACTS if key in facts}, "run.")
        settings["run.device"] = ", ".join(sorted(set(facts.get("devices", []))))
        for plugin in facts.get("plugins", []):
            settings[f"run.plugins.{Path(plugin['name']).name}"] = plugin["sha256"][:16]
    return RunRecords(folder, settings, steps, skipped)


def _plot(a: RunRecords, b: RunRecords, shared: list[int], file: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 5.5), layout="constrained")
    top, bottom = figure.subplots(2, 1, sharex=True, height_ratios=(2, 1))
    marker = "." if len(shared) < 30 else None
    for name, run, style in (("A", a, "-"), ("B", b, "--")):
        steps = sorted(run.steps)
        label = f"{name}: {run.folder}".replace("$", r"\$")
        losses = [run.steps[step]["loss"] for step in steps]
        top.plot(steps, losses, style, marker=marker, linewidth=1, label=label)
    top.set_ylabel("loss")
    top.legend()
    bottom.axhline(0, color="0.8", linewidth=1)
    differences = [b.steps[step]["loss"] - a.steps[step]["loss"] for step in shared]
    bottom.plot(shared, differences, "C3", marker=marker, linewidth=1)
    bottom.set(xlabel="step", ylabel="B - A")
    bottom.xaxis.get_major_locator().set_params(integer=True)
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(file, dpi=110, format=file.suffix[1:].lower() or "png")
    except (OSError, ValueError) as error:
        raise UserError(f"cannot write --plot {file}: {error}") from None
    print(f"Plot: {file}")
