"""The report in Chromium: on a phone, after a resize, in dark modes and in print."""

import io
from types import SimpleNamespace

import nbformat
import numpy as np
import pandas as pd
import plotly.express as px
import plotly.io as pio
import pytest
from PIL import Image
from playwright.sync_api import expect

from nbsupport.detectors import DETECTORS
from nbsupport.figures.charts import plot_curves, plot_heat_map
from nbsupport.figures.theme import BLACK, use_theme
from nbsupport.study.output.chapters import render_chapter
from nbsupport.study.output.pages import Notice, write_page

PHONE, LAPTOP, A4_CONTENT = ({"width": width, "height": 900} for width in (390, 1280, 680))
TITLE = "A title that is far too long for a phone, on which it has to wrap & stay whole"
COUNT_OVERPRINTS = """figure => {
    const boxes = [...figure.querySelectorAll("text:not([transform*='rotate(-45'])")]
        .map(text => text.getBoundingClientRect());
    const overlap = (a, b) => a !== b && a.left < b.right && b.left < a.right
        && Math.min(a.bottom, b.bottom) - Math.max(a.top, b.top) > 4;
    return boxes.filter(a => boxes.some(b => overlap(a, b))).length;
}"""


@pytest.fixture(scope="module")
def report_path(tmp_path_factory):
    """A report with a wide heat map, many curves, a long black line and a wide table."""
    use_theme()
    figures = [
        plot_heat_map(pd.DataFrame(100, range(4), list(DETECTORS)), TITLE),
        plot_curves(dict.fromkeys(DETECTORS, ([0, 1], [0, 100])), "x", "y", "Curves"),
        px.line(y=np.arange(2000) % 50, color_discrete_sequence=[BLACK]),
    ]
    bundles = [pio.renderers[pio.renderers.default].to_mimebundle(x.to_dict()) for x in figures]
    bundles.append({"text/html": pd.DataFrame("91.5 (90.2–92.7)", [0], range(16)).to_html()})
    outputs = [nbformat.v4.new_output("display_data", bundle) for bundle in bundles]
    cells = [
        nbformat.v4.new_markdown_cell("# Chapter\n\n[Next](11_explore.ipynb), [doc](../a.md)"),
        nbformat.v4.new_code_cell("x" * 300, outputs=outputs),
    ]
    directory = tmp_path_factory.mktemp("report")
    nbformat.write(nbformat.v4.new_notebook(cells=cells), directory / "chapter.ipynb")
    notices = [Notice("error", "Failed", "/a/long/path" * 20)]
    write_page(
        directory / "report.html",
        name="layout",
        overview=SimpleNamespace(notices=notices, facts={}, notebooks={}, outcomes=[]),
        findings=[],
        chapters=[render_chapter(directory / "chapter.ipynb", "chapter")],
    )
    return directory / "report.html"


def wait_until_drawn(page):
    page.wait_for_function(
        """[...document.querySelectorAll(".figure")].every(
            figure => figure.dataset.availableWidth == figure.parentElement.clientWidth)""",
        polling=200,
    )


def check_page_fits(page):
    wait_until_drawn(page)
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
    assert not any(figure.evaluate(COUNT_OVERPRINTS) for figure in page.locator(".figure").all())
    assert not page.errors


def test_figures_fit_a_phone_and_follow_a_resize(page, report_path):
    page.set_viewport_size(PHONE)
    page.goto(report_path.as_uri())
    check_page_fits(page)
    expect(page.locator("figcaption").first).to_contain_text(TITLE)
    heat_map, curves, _ = page.locator(".figure").all()
    assert curves.bounding_box()["width"] < PHONE["width"] < heat_map.bounding_box()["width"]
    assert [link.get_attribute("href") for link in page.locator("article a").all()] == [
        "#11_explore",
        None,
    ]
    page.set_viewport_size(LAPTOP)
    check_page_fits(page)
    assert curves.bounding_box()["width"] == page.locator("article").bounding_box()["width"]


def test_text_and_black_lines_stay_visible_in_dark_modes(page, report_path):
    def measure_brightness(element):
        pixels = np.asarray(Image.open(io.BytesIO(element.screenshot())).convert("L"))
        return np.median(pixels), pixels.max()

    page.goto(report_path.as_uri())
    wait_until_drawn(page)
    session = page.context.new_cdp_session(page)
    for scheme, is_forced in (("dark", False), ("light", True)):
        page.emulate_media(color_scheme=scheme)
        session.send("Emulation.setAutoDarkModeOverride", {"enabled": is_forced})
        for selector in (".ytitle", ".nsewdrag"):
            background, foreground = measure_brightness(page.locator(selector).last)
            assert background < 100
            assert foreground > 150


def test_print_keeps_figures_and_tables_within_the_page(page, report_path):
    page.goto(report_path.as_uri())
    page.evaluate("dispatchEvent(new Event('beforeprint'))")
    wait_until_drawn(page)
    page.evaluate("observer.disconnect()")  # no script runs while a page is laid out for print
    page.emulate_media(media="print")
    page.set_viewport_size(A4_CONTENT)
    right_edges = page.locator("td, .figure text").evaluate_all(
        "elements => elements.map(element => element.getBoundingClientRect().right)"
    )
    assert 0.9 * A4_CONTENT["width"] < max(right_edges) <= A4_CONTENT["width"]
    expect(page.locator("figure").first).to_have_css("break-inside", "avoid")


def test_report_of_a_run_draws_every_figure_offline_on_a_phone(page, run):
    requests = []
    page.context.set_offline(True)
    page.on("request", lambda request: requests.append(request.url))
    page.set_viewport_size(PHONE)
    page.goto((run[0] / "report.html").as_uri())
    expect(page.locator(".notice.success")).to_be_in_viewport()
    check_page_fits(page)
    figure_count = page.locator(".figure").count()
    assert figure_count > 20
    expect(page.locator(".figure:has(.main-svg .subplot)")).to_have_count(figure_count)
    assert all(url.startswith(("file:", "data:", "blob:")) for url in requests)
