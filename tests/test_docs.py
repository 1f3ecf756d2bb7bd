"""The manual's commands work, and its links lead somewhere."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path
from string import Template

import pytest

from benchmarks.__main__ import PARTS
from tests.support.jobs import metrics
from tests.support.plugins import forgetting_plugins
from titanlite import cli, load_config

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def shell_blocks(text):
    return re.findall(r"```(?:bash|sh)\n(.*?)```", text, re.S)


@pytest.mark.slow
def test_the_readmes_tour_runs_as_written(tmp_path):
    (tour,) = shell_blocks((ROOT / "README.md").read_text().partition("## A tour")[2])
    for name in ("titanlite", "scripts", "run_train.sh", "README.md"):
        (tmp_path / name).symlink_to(ROOT / name)
    script = f'titanlite() {{ "$PYTHON" -m titanlite "$@"; }}\n{tour}'
    environment = os.environ | {"PYTHON": sys.executable, "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(
        ["bash", "-ec", script], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    for said in (
        "It fits",
        "Stopped after step 1",
        "Resuming from",
        "The runs agree",
        "bits per byte",
    ):
        assert said in done.stdout
    assert [line["step"] for line in metrics(tmp_path / "outputs/a")] == list(range(1, 11))
    assert (tmp_path / "outputs/losses.png").read_bytes().startswith(b"\x89PNG")


@each_page
def test_commands_that_need_a_cluster_at_least_parse(page, monkeypatch):
    monkeypatch.chdir(ROOT)
    script = "".join(shell_blocks(page.read_text())).replace("\\\n", " ")
    variables = dict(re.findall(r'^(\w+)="(.*)"$', script, re.M))
    for line in Template(script).safe_substitute(variables).splitlines():
        if part := re.search(r"python -m benchmarks (\w+)", line):
            assert part[1] in PARTS, line
        if not re.match(r"(\w+=\S+ +)*(titanlite|\./run_train\.sh|scripts/)", line):
            continue
        words = shlex.split(line.partition(" || ")[0], comments=True)
        files = [word.partition("=")[2] for word in words if word.startswith("CONFIG_FILE=")]
        program, *words = [word for word in words if not re.match(r"[A-Z_]+=", word)]
        if program.startswith("scripts/"):
            assert Path(program).exists(), line
            continue
        args, rest = cli._parser().parse_known_args(
            words if program == "titanlite" else ["train", *words]
        )
        assert args.takes_config or not rest, line
        if args.takes_config:
            files += [word for word in rest if word.endswith(".toml")]
            shipped = next((file for file in files if file.startswith("train_configs/")), None)
            flags = [word for word in rest if word not in files]
            with forgetting_plugins():
                load_config(shipped, [*flags, *(f"--plugin={name}" for name in args.plugin)])


@each_page
def test_links_lead_to_files_and_headings(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        file = page.parent / target if target else page
        assert file.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", file.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
