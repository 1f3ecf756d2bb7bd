"""Prints the suite's results as Markdown, or writes them between a page's marker comments."""

import argparse
import re
import statistics
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from benchmarks.arguments import add_results_folder
from benchmarks.markdown import Row, table
from benchmarks.results import Result, read
from benchmarks.timing import quartiles, ratios

OURS = "titanlite"
# What the estimate of a step's time assumes of an H100. None was measured with this project.
MATMUL_TFLOP_S, ATTENTION_TFLOP_S, MEMORY_GIB_S, LINK_GIB_S = 650, 400, 2500, 330


def _mib(size: float | None) -> str:
    return "" if size is None else f"{size / 2**20:,.{0 if size >= 100 * 2**20 else 1}f}"


def _spread(values: Sequence[float], digits: int = 2) -> str:
    low, middle, high = (f"{value:,.{digits}f}" for value in quartiles(values))
    return f"{middle} ({low} to {high})"


def _percent_more(times: Sequence[float], others: Sequence[float]) -> str:
    return _spread([100 * (ratio - 1) for ratio in ratios(times, others)], 1)


def _sizes(found: Result) -> dict[str, int | None]:
    sizes = {"Peak": found["peak_bytes"]}
    if found["resident_bytes"]:
        sizes["Peak above weights and moments"] = found["peak_bytes"] - found["resident_bytes"]
    sizes |= {"Saved": found["saved_bytes"], "Moved": found.get("moved_bytes")}
    if found.get("update_bytes"):
        sizes["Moved before the update"] = found["moved_bytes"] - found["update_bytes"]
    return sizes


def _stacks(result: Result) -> Iterator[Row]:
    ours = result["stacks"].get(OURS, {})
    for stack, found in result["stacks"].items():
        row = {"Case": result["case"], "Stack": stack}
        if "seconds" not in found:
            yield row | {"Tokens/s": "skipped" if "skipped" in found else "failed"}
            continue
        seconds, paired = found["seconds"], stack != OURS and "seconds" in ours
        share = result["flops"] / statistics.median(seconds) / result["matmul_rate"]
        row |= {
            "Tokens/s": _spread([result["tokens"] / s for s in seconds], 0),
            "titanlite's speed, x": _spread(ratios(seconds, ours["seconds"])) if paired else "",
            "Of matmul rate": f"{share:.0%}",
            "Host reads": str(found.get("host_reads", "")),
        }
        for name, size in _sizes(found).items():
            our_size = _sizes(ours)[name] if paired else None
            ratio = f" [{our_size / size:.2f}]" if size and our_size is not None else ""
            row[f"{name}, MiB"] = _mib(size) + ratio
        yield row


def _counts(result: Result) -> Iterator[Row]:
    for stack, found in result["stacks"].items():
        row = {"Case": result["case"], "Stack": stack}
        if "launches" not in found:
            yield row | {"Launches": "skipped" if "skipped" in found else "failed"}
            continue
        yield row | {
            "Launches": f"{found['launches']:,}",
            "Waits": str(found["waits"]),
            "Moved, GiB": f"{found['moved_gib']:,.1f}",
            "Matmul TFLOP": f"{found['matmul_tflop']:,.1f}",
            "Peak allocated, GiB": f"{found['allocated_gib']:,.1f}",
            "Attention": ", ".join(found["attention"]),
        }


def _shipped(result: Result) -> Iterator[Row]:
    sent = result["sent_gib"]
    to_experts = sent.get("send", 0) + sent.get("all_to_all", 0)
    seconds = (
        result["matmul_tflop"] / MATMUL_TFLOP_S
        + result["attention_tflop"] / ATTENTION_TFLOP_S
        + result["moved_gib"] / MEMORY_GIB_S
        + to_experts * (result["uncovered_share_of_sends"] or 0) / LINK_GIB_S
    )
    yield {
        "Config": result["config"],
        "Microbatches": str(result["microbatches"]),
        "Launches": f"{result['launches']:,}",
        "Waits": str(result["waits"]),
        "Moved, GiB": f"{result['moved_gib']:,.1f}",
        "Matmul TFLOP": f"{result['matmul_tflop']:,.1f}",
        "Sent for FSDP, GiB": f"{sum(sent.values()) - to_experts:,.1f}",
        "Sent to experts, GiB": f"{to_experts:,.1f}",
        "Peak allocated, GiB": f"{result['allocated_gib']:,.1f}",
        "Attention": ", ".join(result["attention"]),
        "Start-up keeps": " and ".join(result["keeps"]),
        "Estimated step, s": f"{seconds:.2f}",
    }


def _budget(result: Result) -> Iterator[Row]:
    common = {"Budget, MiB": _mib(result["budget_bytes"])}
    if "rows" in result:
        for row in result["rows"]:
            yield common | {
                "Top-k, traced in bf16": str(row["top_k"]),
                "Tokens x top-k x dim, MiB": _mib(row["whole_bytes"]),
                "Largest piece, MiB": _mib(row["piece_bytes"]),
                "Largest of the experts' width, MiB": _mib(row["expert_width_bytes"]),
                "Largest block of a weight's gradient, MiB": _mib(row["weight_block_bytes"]),
                "Largest index map, MiB": _mib(row["index_bytes"]),
            }
        return
    layer = "{tokens:,} tokens, dim {dim:,}, width {hidden:,}, top {top_k} of {experts}"
    common = {"Layer": layer.format(**result["work"])} | common
    if "seconds" in result:
        seconds = result["seconds"]
        yield common | {
            "Tokens x top-k x dim, MiB": _mib(result["whole_bytes"]),
            "Time added to no budget, %": _percent_more(seconds["default"], seconds["unbounded"]),
        }
    else:
        yield common | {
            "Largest piece, MiB": _mib(result["piece_bytes"]),
            "In plain autograd, MiB": _mib(result["naive_piece_bytes"]),
            "Worst relative gap in a gradient": f"{result['gradient_gap']:.1e}",
        }


def _saved(result: Result) -> Iterator[Row]:
    yield {
        "Model": result["case"],
        "Formula, MiB": _mib(result["formula_bytes"]),
        "Routed experts, MiB": _mib(result["experts_bytes"]),
        "Over the formula": f"{result['experts_bytes'] / result['formula_bytes'] - 1:.2%}",
        "Router, MiB": _mib(result["router_bytes"]),
        "Shared experts, MiB": _mib(result["shared_bytes"]),
    }


def _scaling(result: Result) -> Iterator[Row]:
    moved, saved, seconds = result["moved_bytes"], result["saved_bytes"], result["seconds"]
    yield {
        "Change": "{:,} to {:,} {}".format(*result["values"], result["case"]),
        "Time, x": _spread(ratios(seconds["large"], seconds["small"])),
        "Saved, x": f"{saved[1] / saved[0]:.2f}",
        "Moved, x": f"{moved[1] / moved[0]:.2f}",
        "Operator calls": "{:,} to {:,}".format(*result["operator_calls"]),
    }


def _loop(result: Result) -> Iterator[Row]:
    seconds = result["seconds"]
    between = [100 * ratio for ratio in ratios(seconds["between"], seconds["bare"])]
    yield {
        "Model": result["case"],
        "Bare step, ms": _spread([1000 * s for s in seconds["bare"]], 0),
        "The loop adds, %": _percent_more(seconds["loop"], seconds["bare"]),
        "Loader and metrics alone, %": _spread(between),
    }


def _lora(result: Result) -> Iterator[Row]:
    full = result["ways"]["full"]
    for way, found in result["ways"].items():
        seconds = found["seconds"]
        yield {
            "Model": result["case"],
            "Training": way,
            "Trained parameters": f"{found['trained']:,}",
            "Step, ms": _spread([1000 * s for s in seconds], 0),
            "Time, x": "" if found is full else _spread(ratios(seconds, full["seconds"])),
            "Peak, MiB": _mib(found["peak_bytes"]),
            "Peak, x": "" if found is full else f"{found['peak_bytes'] / full['peak_bytes']:.2f}",
            "Saved, MiB": _mib(found["saved_bytes"]),
        }


ROWS: dict[str, Callable[[Result], Iterator[Row]]] = {
    "step": _stacks,
    "layer": _stacks,
    "budget": _budget,
    "saved": _saved,
    "scaling": _scaling,
    "loop": _loop,
    "lora": _lora,
    "counts": _counts,
    "shipped": _shipped,
}


def _caption(result: Result) -> str:
    machine = result["machine"]
    if result["part"] == "saved":
        return f"Traced on the meta device in bf16, at {result['tokens']:,} tokens"
    if result["part"] in ("counts", "shipped"):
        caption = f"Counts from the dry GPU, not a GPU's results. It stood in for {machine}"
    elif "(dry)" in machine:
        caption = f"Rehearsed on {machine}, where times mean nothing"
    else:
        caption = f"Measured on {machine}, in {result['rounds']} rounds"
    if result["part"] == "step" and result.get("untuned_flex"):
        caption += ", with torchtitan's flex attention not autotuned"
    if result["tiny"]:
        caption += ", at tiny shapes that only check the benchmark"
    return caption


def render(part: str, results: Sequence[Result]) -> str:
    """Return the part's tables. Each machine has its own, under a line that names it."""
    machines: dict[str, dict[str, list[Row]]] = {}
    for result in sorted(results, key=lambda result: "compiled" in result["case"]):
        if result["part"] == part:
            # Each kind of budget case has other columns, and so a table of its own.
            kind = result["case"].split(",")[0] if part == "budget" else ""
            tables = machines.setdefault(_caption(result), {})
            tables.setdefault(kind, []).extend(ROWS[part](result))
    blocks = []
    for caption, tables in machines.items():
        blocks += [f"{caption}:", *map(table, tables.values())]
    return "\n\n".join(blocks)


def rewrite(page: str, results: Sequence[Result]) -> str:
    """Replace the tables of the parts that have results, and leave the others."""

    def replace(match: re.Match[str]) -> str:
        tables = render(match["part"], results)
        return f"{match['start']}\n\n{tables}\n\n{match['end']}" if tables else match[0]

    markers = r"(?P<start><!-- bench:(?P<part>\w+) -->).*?(?P<end><!-- /bench:(?P=part) -->)"
    return re.sub(markers, replace, page, flags=re.DOTALL)


def main(parser: argparse.ArgumentParser, words: list[str]) -> int:
    add_results_folder(parser)
    parser.add_argument("--docs", type=Path, help="rewrite this page's tables instead of printing")
    args = parser.parse_args(words)
    if not (results := read(args.out)):
        parser.error(f"{args.out} holds no results. Run a part first, or change --out.")
    if args.docs and not args.docs.is_file():
        parser.error(f"--docs {args.docs} is not a file.")
    if args.docs:
        args.docs.write_text(rewrite(args.docs.read_text(), results))
        return 0
    for part in ROWS:
        if text := render(part, results):
            print(f"## {part}\n\n{text}\n")
    return 0
