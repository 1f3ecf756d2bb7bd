"""The report's page, in a browser with no network."""

import contextlib
import shutil
from unittest import mock

import pytest

from tests.support.recorded_runs import write_run
from tests.support.runs import command
from titanlite.report import curves

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on the PATH"),
]
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
HOSTILE = "<!--<script><img src=x onerror=document.title=1><b>%{x}&amp;"
STEPS = 3000


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    folder = tmp_path_factory.mktemp("page")
    losses = [3 - step / STEPS for step in range(STEPS)]
    loads = {"moe": {"0": {"expert_load": [4, 2, 2, 0]}, "1": {"expert_load": [2, 2, 2, 2]}}}
    more = {step: dict(loads) for step in range(10, STEPS + 1, 10)}
    more |= {step: more.get(step, {}) | {"phase": 1} for step in range(2001, STEPS + 1)}
    write_run(folder / "0", losses, validation=2.0, more=more | {501: {"warmup": True}})
    spiked = [loss + 0.5 for loss in losses]
    spiked[1233], spiked[2500] = 9.0, None
    write_run(folder / HOSTILE, spiked, {"model.flavor": f"</script>{HOSTILE}"}, validation=2.5)
    with mock.patch.object(curves, "MOST_BUCKETS", 300):
        assert command("report", folder, "--html", folder / "report.html").status == 0
    return folder / "report.html"


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET)


@contextlib.contextmanager
def opened(browser, file, **options):
    problems = []
    with browser.new_context(offline=True, **options) as context:
        page = context.new_page()
        page.on("pageerror", problems.append)
        page.on(
            "console", lambda message: message.type == "error" and problems.append(message.text)
        )
        page.on(
            "request",
            lambda each: each.url.startswith(("file:", "data:")) or problems.append(each.url),
        )
        page.goto(file.as_uri())
        yield page
    assert not problems


def traces(page, plot, kind):
    return page.evaluate(f"document.getElementById('{plot}').data.filter(t => t.meta == '{kind}')")


def test_no_smoothing_hides_a_spike_and_every_mark_is_at_its_step(browser, file):
    with opened(browser, file) as page:
        page.locator("#smoothing").fill("100")
        assert max(traces(page, "curves", "curve")[1]["y"]) < 3.6
        assert max(traces(page, "curves", "band")[1]["y"]) == 9
        (spikes,) = traces(page, "curves", "spike")
        assert (spikes["x"][0], spikes["y"][0]) == (1234, 9)
        marks = {
            kind: traces(page, "curves", kind)[0]["x"] for kind in ("skipped", "resumed", "phase")
        }
        assert marks == {"skipped": [2501], "resumed": [501], "phase": [2001]}


def test_axes_gaps_zoom_and_expert_loads(browser, file):
    with opened(browser, file) as page:
        for axis, last in {
            "tokens": 100 * STEPS,
            "flops": 1000 * STEPS,
            "seconds": STEPS / 2,
        }.items():
            page.select_option("#axis", axis)
            assert traces(page, "curves", "curve")[0]["x"][-1] == pytest.approx(
                last, rel=0.2 if axis == "flops" else 1e-6
            )
        assert traces(page, "gaps", "curve")[1]["y"][50] == pytest.approx(0.5, abs=1e-4)
        page.select_option("#baseline", index=1)
        assert traces(page, "gaps", "curve")[0]["y"][50] == pytest.approx(-0.5, abs=1e-4)

        page.locator("#curves").scroll_into_view_if_needed()
        box = page.locator("#curves").bounding_box()
        page.mouse.move(box["x"] + 300, box["y"] + 150)
        page.mouse.down()
        page.mouse.move(box["x"] + 500, box["y"] + 152, steps=5)
        page.mouse.up()
        page.wait_for_timeout(300)
        page.locator("#smoothing").fill("0")
        low, high = page.evaluate("document.getElementById('curves').layout.xaxis.range")
        assert 0 < high - low < STEPS / 2 / 4

        column = "document.getElementById('{}').data[0].z.map(row => row[0])"
        assert page.evaluate(column.format("by-layer")) == [2, 1]
        assert page.evaluate(column.format("experts")) == [2, 1, 1, 0]


@pytest.mark.parametrize(("scheme", "colour"), [("light", "#ffffff"), ("dark", "#14181d")])
def test_a_narrow_page_fits_follows_the_theme_and_keeps_users_text_as_text(
    scheme, colour, browser, file
):
    with opened(browser, file, color_scheme=scheme, viewport={"width": 380, "height": 800}) as page:
        assert page.evaluate("document.documentElement.scrollWidth") <= 380
        assert page.evaluate("document.getElementById('curves').layout.paper_bgcolor") == colour
        page.evaluate("Plotly.Fx.hover('curves', [{curveNumber: 3, pointNumber: 5}])")
        for part in ("#legend", "table >> nth=0", "#curves .hovertext"):
            assert HOSTILE in page.locator(part).text_content()
        assert page.title() == "titanlite report" and not page.locator("img, b").count()
