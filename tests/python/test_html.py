"""The HTML report, in headless Chromium."""

import dataclasses
import os
import shutil

import numpy as np
import pytest

from gradaudit._report import html
from gradaudit._report.content import Grid, Standing
from reports import MAKERS, SHOWN, report

# How light the heat map is, on average, around a point given as shares of its size.
LIGHTNESS = """([x, y]) => {
  const canvas = document.getElementById("heat-map");
  const {data} = canvas.getContext("2d").getImageData(x * canvas.width, y * canvas.height, 6, 6);
  return data.filter((_, i) => i % 4 < 3).reduce((a, b) => a + b) / (36 * 3 * 255);
}"""


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium") or shutil.which("google-chrome")
    if not program and not os.environ.get("CI"):
        pytest.skip("there is no Chromium")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture
def show(browser, tmp_path):
    """Opens a page. An error in it, or a request from it, fails the test."""
    troubles = []
    context = browser.new_context(viewport={"width": 1200, "height": 800})

    def open_page(text, scheme="light"):
        path = tmp_path / "report.html"
        path.write_text(text if isinstance(text, str) else html.render(text._content))
        page = context.new_page()
        page.emulate_media(color_scheme=scheme)
        page.on("pageerror", troubles.append)
        page.on("console", lambda said: said.type == "error" and troubles.append(said.text))
        page.on("request", lambda sent: sent.url == path.as_uri() or troubles.append(sent.url))
        page.goto(path.as_uri())
        return page

    yield open_page
    context.close()
    assert troubles == []


def column(page, number):
    return page.locator(f"#sites tbody td:nth-child({number})").all_inner_texts()


@pytest.mark.parametrize("sort", MAKERS)
def test_the_summary_says_what_the_text_says(sort, show):
    found = report(sort)
    page = show(found)
    assert found.verdict.upper() in page.inner_text("#verdict")
    summary = " ".join(page.inner_text("#summary").split())
    for label, text in found._content.lines:
        assert label == "where" or " ".join(text.split()).rpartition(": ")[2] in summary
    page.set_viewport_size({"width": 400, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") <= 400


def test_a_capture_bug_has_its_line_its_ops_and_its_error_map(show):
    page = show(report("capture"))
    first = report("capture").findings[0]
    assert first.evidence["source"]["code"] in page.inner_text(".code .named")
    marked = page.locator("#op-diff .changed").first.locator("mark").all_inner_texts()
    assert marked == ["lr=0.01", "lr=0.1"]
    assert page.locator("#error-map rect").count() == first.evidence["values"]["differing"]
    assert page.input_value("#step") == f"step {first.step}"


def test_an_accumulation_bug_has_a_bar_for_each_micro_batch(show):
    bars = show(report("accumulation")).locator("#weights rect").all()
    weights = np.array(report("accumulation").findings[0].evidence["weights"])
    widths = np.array([bar.bounding_box()["width"] for bar in bars])
    assert widths / widths[0] == pytest.approx(weights / weights[0], rel=0.02)


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_the_heat_map_reads_without_colour_and_picks_steps(scheme, show):
    page = show(report("capture"), scheme)
    equal, differs = (page.evaluate(LIGHTNESS, [0.98, y]) for y in (0.3, 0.88))
    assert (equal - differs) * (1 if scheme == "light" else -1) > 0.35
    page.click("#theme")
    assert abs(page.evaluate(LIGHTNESS, [0.98, 0.3]) - equal) > 0.5
    before = page.locator("#order-plot").screenshot()
    page.click("#heat-map", position={"x": 500, "y": 48})
    assert page.input_value("#step") == "step 0"
    assert "step 0, equal bit for bit" in page.inner_text("#tip")
    assert page.locator("#order-plot").screenshot() != before


def test_the_table_filters_and_sorts(show):
    page = show(report("capture"))
    page.uncheck("#only-differing")
    assert len(column(page, 2)) == len(report("capture")._content.grid.sites)
    page.fill("#filter", "W?I*t")
    page.select_option("#kind", "state")
    assert column(page, 2) == ["weight"]
    page.fill("#filter", "")
    page.select_option("#kind", "")
    for descending in (True, False):
        page.get_by_role("button", name="error").click()
        errors = list(map(float, column(page, 6)))
        assert errors == sorted(errors, reverse=descending)
        assert len(set(errors)) > 2


def test_users_text_stays_text(show):
    page = show(report("hostile"))
    assert page.locator("script").count() == 2
    assert page.locator("img, b").count() == 0
    assert SHOWN in page.inner_text(".named")
    assert SHOWN in page.inner_text("#error-map h2")
    page.fill("#filter", "]]>&amp;[red]\\")
    assert SHOWN in column(page, 2)


def test_a_notebook_gets_the_page_in_a_frame(show):
    page = show(f"<meta charset=utf-8><p>above</p>{report('hostile')._repr_html_()}")
    assert page.locator("script").count() == 0
    assert SHOWN in page.frame_locator("iframe").locator("#sites tbody").inner_text()


def test_a_large_page_is_small_and_shows_a_lone_fault(show):
    content = report("pass")._content
    cells = np.zeros((5000, 100), content.grid.cells.dtype)
    cells["standing"], cells["limit"] = Standing.WITHIN, 1e-5
    cells["error"] = np.random.default_rng(0).uniform(0, 1e-5, cells.shape)
    cells[4321, 77] = (Standing.DIFFERS, 0.25, 1e-5, 1, 1)
    sites = [
        (f"model.decoder.layers.{i}.self_attn.q_proj.weight", "final_grad") for i in range(5000)
    ]
    text = html.render(
        dataclasses.replace(content, grid=Grid(sites, list(range(100)), cells, 5000))
    )
    assert len(text.encode()) < 10**7
    page = show(text)
    assert page.locator("#sites tbody tr").inner_text().split("\t")[4:7] == [
        "step 77",
        "2.5e-1",
        "1.0e-5",
    ]
    page.uncheck("#only-differing")
    assert len(column(page, 1)) == 100
    page.click("#more")
    assert len(column(page, 1)) == 400
