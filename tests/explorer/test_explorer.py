"""The explorer of a tiny run: in Python, in a page with no kernel, and in JupyterLab."""

import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from playwright.sync_api import expect

from nbsupport import explore
from nbsupport.detectors.deviation import build_ensemble_rule
from nbsupport.errors import InputError
from nbsupport.evaluation.judge import Judge
from nbsupport.evaluation.tables import summary
from nbsupport.explorer.playground import SLIDER_SPECS, attack_image
from nbsupport.explorer.run_data import ADAPTIVE_ATTACK, RunData
from nbsupport.study.output.metrics import read_table
from tests.explorer.jupyterlab import execute_command, serve_notebook
from tests.explorer.views import (
    CLASS_NAMES,
    DETECTORS,
    PROTOCOL_LABELS,
    RUN_NAME,
    View,
    format_rates,
)
from tests.study.projects import create_study

ENSEMBLE = {"detector": "confidence_drop", "space": "raw", "surrogates": ["knn", "lr"], "votes": 2}


@pytest.fixture(scope="module")
def explorer(tiny_study):
    return explore(tiny_study)


@pytest.fixture(scope="module")
def run_data(tiny_study):
    return RunData(tiny_study)


@pytest.fixture(scope="module")
def html_path(tiny_study, explorer, tmp_path_factory):
    """A page with two views, of which the second opens on an ensemble."""
    path = tmp_path_factory.mktemp("page") / "page.html"
    views = explorer._repr_html_() + explore(tiny_study, **ENSEMBLE)._repr_html_()
    path.write_text(f'<!doctype html><meta charset="utf-8">{views}', "utf-8")
    return path


@pytest.fixture
def view(page, html_path):
    page.context.set_offline(True)
    page.goto(html_path.as_uri())
    yield View(page)
    assert not page.errors


def read_rows(study, name, detector):
    table = read_table(study.directory, name)
    return table[table.detector == detector]


def summarise_rule(run_data, rule, fp):
    judge = Judge(run_data.tuning.judge.table, fp)
    return summary(judge, {"rule": rule}).iloc[0]


def test_page_shows_rates_of_saved_tables_in_both_protocols(view, tiny_study):
    view.select_option("Surrogate", "tuned ensemble")
    for detector in DETECTORS:
        view.select_option("Detector", detector)
        row = read_rows(tiny_study, "summary", detector).iloc[0]
        attacks = read_rows(tiny_study, "by_attack", detector)
        view.select_option("Clean", PROTOCOL_LABELS["paper"])
        assert view.read_rates() == format_rates(row.sae, row.fae, row.fp)
        assert view.read_texts("#harmonic") == format_rates(row.harmonic)
        assert view.read_texts("#attackBars b") == format_rates(*attacks.sae)
        view.select_option("Clean", PROTOCOL_LABELS["deployed"])
        assert view.read_rates()[::2] == format_rates(row.sae_all, row.fp_all)
        assert view.read_texts("#attackBars b") == format_rates(*attacks.sae_all)


def test_class_filter_shows_rates_of_by_class_and_names_as_text(view, tiny_study):
    view.select_option("Detector", "max_softmax")
    view.click_button("Accepted")
    rows = read_rows(tiny_study, "by_class", "max_softmax").itertuples()
    for name, row in zip(CLASS_NAMES, rows, strict=True):
        view.select_option("Class", name)
        assert view.read_rates()[::2] == format_rates(row.detection, row.fp_all)
        assert {text.split(" · ")[0] for text in view.read_texts(".card p")} == {
            f"true class: {name}"
        }
    assert view.read_texts("#run option") == [RUN_NAME]


def test_page_opens_on_one_surrogate_and_typed_target_sets_rates(view, run_data):
    assert view.read_texts("#title") == ["d_score histogram of svm on pca4"]
    view.click_button("Confidence")
    view.select_option("Feature space", "raw")
    view.select_option("Surrogate", "lr")
    assert view.read_texts("#title") == ["Confidence histogram of lr on raw"]
    view.type_target("20")
    row = summarise_rule(run_data, build_ensemble_rule("confidence", "raw", ["lr"]), 0.2)
    assert view.read_rates()[::2] == format_rates(row.sae_all, row.fp_all)

    view.type_target("21")
    view.page.keyboard.press("Enter")
    expect(view.get_control("Target FP (%)")).to_have_value("20")
    expect(view.find("#status")).to_contain_text("nearest available target to 21% is 20%")


def test_dragged_threshold_stays_when_attack_changes(view):
    initial_threshold, box = view.read_texts("#thresholdValue"), view.find("text.handle")
    box.hover()
    view.page.mouse.down()
    view.page.mouse.move(0, box.bounding_box()["y"])
    view.page.mouse.up()
    expect(view.get_control("Target FP (%)")).to_have_value("75")
    view.get_control("Threshold").press("ArrowRight")
    expect(view.get_control("Target FP (%)")).to_have_value("50")
    view.wait_until_drawn()
    threshold = view.read_texts("#thresholdValue")
    view.select_option("Attack", "DeepFool")
    assert view.read_texts("#thresholdValue") == threshold != initial_threshold


@pytest.mark.parametrize("index", [0, 1])
def test_bars_right_of_line_hold_flagged_images(view, index):
    view = View(view.page, index)
    view.select_option("Clean", PROTOCOL_LABELS["paper"])
    if index == 0:  # whose scores tie to within 1e-9
        view.select_option("Detector", "prediction_deviation")
        view.select_option("Feature space", "raw")
        view.select_option("Surrogate", "knn")
        view.select_option("Attack", "FGSM-0.3")
    line_x = float(view.find(".threshold").first.get_attribute("x1"))
    bars = view.find(".bar.successful").evaluate_all(
        "bars => bars.map(bar => [bar.x.baseVal.value, bar.width.baseVal.value, bar.textContent])"
    )
    counts = np.array([int(re.search(r": (\d+) images? with", text)[1]) for *_, text in bars])
    is_right = np.array([x >= line_x for x, *_ in bars])
    assert all(width > 2 and not x < line_x < x + width for x, width, _ in bars)
    if index == 0:
        sae = float(view.read_texts("#sae")[0].rstrip("%"))  # which weights the classes
        assert sae == pytest.approx(100 * counts[is_right].sum() / counts.sum(), abs=1)
    view.find(".bar.successful").last.click()
    view.wait_until_drawn()
    assert is_right[-1]
    assert set(view.read_texts(".badge")) == {"flagged"}


def test_cards_follow_attack_and_drop_selected_bar(view):
    view.find(".bar.clean").first.click()
    expect(view.find(".card header b").first).to_have_text("clean")
    view.find("#attackBars button", has_text="DeepFool").click()
    expect(view.find(".card header b").first).to_have_text("DeepFool")
    assert set(view.read_texts(".card header b")) == {"DeepFool"}
    assert set(view.read_texts(".badge")) == {"not flagged"}


def test_page_shows_adaptive_examples_and_certified_radius(view, tiny_study):
    view.select_option("Attack", ADAPTIVE_ATTACK)
    expect(view.find("#notes")).to_contain_text("no successful attack")
    view.select_option("Detector", "max_softmax")
    assert view.read_texts("#sae") == ["0.0%"]
    assert set(view.read_texts(".card header b")) == {ADAPTIVE_ATTACK}

    view.select_option("Attack", "paper suite")
    view.select_option("Detector", "robust_surrogate")
    view.click_button("Detected")
    expect(view.find(".card").first).to_contain_text("certified radius")
    view.click_button("Certified radius")
    for detector in ("robust_surrogate", "max_softmax"):
        row = read_rows(tiny_study, "summary", detector).iloc[0]
        cells = view.find("#worstCaseRows tr", has_text=detector).locator("td")
        assert cells.all_text_contents() == format_rates(row.robust_certified, row.robust_adaptive)
    expect(view.find("#radiusChart .curve")).to_have_count(1)


def test_views_are_independent_and_fit_phone_and_dark_theme(view, run_data):
    second = View(view.page, 1)
    view.type_target("50")
    second.select_option("Clean", PROTOCOL_LABELS["paper"])
    row = summarise_rule(run_data, build_ensemble_rule("confidence", "raw", ["knn", "lr"], 2), 0.05)
    assert second.read_rates() == format_rates(row.sae, row.fae, row.fp)

    view.page.set_viewport_size({"width": 390, "height": 800})
    view.page.add_style_tag(content="body { color: rgb(250, 250, 250); background: black }")
    expect(view.find("#histogram svg")).to_have_attribute("viewBox", re.compile(r"0 0 3\d\d "))
    expect(view.find("#histogram .tick").first).to_have_css("fill", "rgb(250, 250, 250)")
    assert view.page.evaluate("document.documentElement.scrollWidth <= innerWidth")


def test_run_with_no_successful_attack_shows_false_positives_alone(page, tiny_study):
    Path("identity.py").write_text("def attack(model, images, labels):\n    return images")
    attacks = {"suites": ["own"], "only": [], "own": {"Identity": "identity:attack"}}
    study = create_study(
        {"name": "identity", "only_detectors": ["max_softmax"], "attacks": attacks}
    )
    row = study.save_results(study.scores.tune_detectors()).iloc[0]
    page.set_content(explore(study)._repr_html_())
    assert View(page).read_rates() == ["–", "–", *format_rates(row.fp_all)]
    assert not page.errors


def test_images_are_those_of_their_rows(run_data):
    indices = np.random.default_rng(0).permutation(len(run_data.rows))
    predicted = run_data.study.cnn.network.predict(run_data.load_images(indices)[1])
    assert predicted.tolist() == run_data.rows.predicted[indices].tolist()


@pytest.mark.parametrize("method", SLIDER_SPECS)
def test_playground_scores_attack_with_every_detector(method, run_data):
    result = attack_image(run_data, method, SLIDER_SPECS[method].maximum, 0)
    assert result["isMisclassified"] == (
        result["card"]["topClasses"][0][0] != result["card"]["label"]
    )
    assert [row["detector"] for row in result["decisions"]] == DETECTORS


@pytest.mark.parametrize(
    ("controls", "message"),
    [
        ({"detector": "max_softmax", "space": "raw"}, "has no surrogates"),
        ({"surrogates": "forest"}, "no surrogate 'forest'"),
        ({"votes": 2}, "votes must be from 1 to 1"),
        ({"attacks": []}, "attacks is empty"),
        ({"label": 3}, "from 0 to 2"),
        ({"fp": 5}, "between 0 and 1"),
        ({"target": 5}, "no setting 'target'"),
    ],
)
def test_invalid_control_raises_input_error(controls, message, explorer):
    with pytest.raises(InputError, match=message):
        explorer.compute_rates(**controls)


def test_jupyterlab_serves_kernel_requests_and_view_outlives_kernel(page, tiny_study, explorer):
    broken_directory = tiny_study.directory.with_name("broken")
    broken_directory.mkdir()
    (broken_directory / "scores.parquet").touch()
    page.set_viewport_size({"width": 1280, "height": 720})
    source = f"import nbsupport; nbsupport.explore({RUN_NAME!r})"
    with serve_notebook(tiny_study.directory.parents[1], source) as url:
        page.goto(url)
        page.get_by_text("| Idle").wait_for()
        execute_command(page, "notebook:run-all-cells")
        view = View(page)
        expect(view.get_control("Run")).to_be_enabled()
        for selector in ("#detector", "#target", "#histogram svg"):
            expect(view.find(selector)).to_be_in_viewport(ratio=1)
        opening_rates = view.read_rates()

        view.type_target("12.5")  # 1 and 2 are also JupyterLab's shortcuts for headings
        view.select_option("Surrogate", "own ensemble")
        view.get_control("lr").check()
        view.select_option("Votes", "2")
        view.select_option("Attack", "several attacks")
        view.get_control("DeepFool").uncheck()
        view.wait_until_drawn()
        attacks = ["FGSM-0.1", "FGSM-0.2", "FGSM-0.3"]
        rates = explorer.compute_rates(surrogates=["lr", "svm"], votes=2, fp=0.125, attacks=attacks)
        assert view.read_rates() == format_rates(*rates.loc["all", ["sae", "fae", "fp"]])

        view.select_option("Run", "broken")
        expect(view.find("#status")).to_contain_text("broken cannot be opened")
        expect(view.get_control("Run")).to_have_value(RUN_NAME)
        view.select_option("Run", "other")
        row = pd.read_csv(broken_directory.with_name("other") / "summary.csv").iloc[0]
        assert view.read_rates()[::2] == format_rates(row.sae_all, row.fp_all)
        view.click_button("Playground")
        assert view.read_texts("#attackedDecisions span") == ["bright"]

        execute_command(page, "docmanager:save")
        page.reload()
        expect(View(page).get_control("Run")).to_be_enabled()
        page.evaluate("jupyterapp.serviceManager.sessions.shutdownAll()")
        expect(view.get_control("Run")).to_be_disabled()
        page.reload()
        assert View(page).read_rates() == opening_rates
        view.click_button("Confidence")
        expect(view.find("#title")).to_contain_text("Confidence histogram")
        expect(page.get_by_text("model not found")).to_have_count(0)

        # A changed notebook no longer matches its signature, so its scripts do not run.
        path = tiny_study.directory.parents[1] / "explorer.ipynb"
        path.write_text(path.read_text("utf-8").replace("nbsupport; ", "nbsupport;  "), "utf-8")
        page.reload()
        expect(page.get_by_alt_text("Score histograms of the clean images")).to_be_visible()
