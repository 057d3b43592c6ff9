"""What report.html says about a run of the tiny project, however the run ends."""

import re
import shutil
from pathlib import Path

import pandas as pd
import pytest

from nbsupport.study.config.paths import NOTEBOOK_PATHS
from nbsupport.study.output.findings import summarise_findings
from nbsupport.study.output.metrics import read_table
from tests.study.projects import (
    create_study,
    get_source,
    read_files,
    read_page_text,
    run_command,
    write_cell,
)

PRIMARY = Path("runs/quick")
pytestmark = pytest.mark.usefixtures("kernel")


def read_overview():
    return read_page_text().partition("Findings")[0]


def test_report_starts_with_the_inputs_and_what_was_skipped():
    run_command("01,05", {"only_detectors": ["max_softmax"]})
    text = read_overview()
    assert "Data images.npz, 240 images of 1×7×7 in 3 classes." in text
    assert "Network tiny_net:build with weights.pt, 283 parameters." in text
    assert "05_tiny: only_detectors leaves out prediction_deviation" in text
    assert "No detector has been measured" in read_page_text()


def test_partial_run_names_what_is_missing_and_no_winner():
    output = run_command("09")
    text = read_page_text()
    count = len(create_study().fitting.list_detectors())
    scope = f"1 of {len(NOTEBOOK_PATHS)} notebooks finished, and 3 of {count} detectors measured."
    assert f"Partial run {scope}" in text
    assert f"Partial run. {scope}" in output
    assert re.search(r"Not measured .*fused.* Ran 09_tiny Not selected by --only 00_tour", text)
    assert "does not show which detector is best" in text
    for name, reason in create_study().list_skipped().items():
        assert f"{name}: {reason}." in read_overview()


def test_missed_bound_is_no_success():
    overrides = {"notebooks": "05", "expect.max_softmax.fp_all": {"max": 100}}
    run_command("05", overrides)
    assert re.search("Complete 1 of 1 notebook finished.* Every bound", read_overview())
    run_command("05", overrides | {"expect.max_softmax.fp_all": {"min": 99, "max": 100}}, status=3)
    rate = read_table(PRIMARY, "summary").fp_all[0]
    text = read_overview()
    assert "Missed 1 of 2 bounds" in text
    assert f"Missed max_softmax.fp_all is {rate:g}, under its min of 99. Met max_softmax" in text
    assert "Complete" not in text


def test_failure_stays_in_the_report_until_its_notebook_finishes():
    run_command("05")
    write_cell("05", "raise ValueError('<b>no</b>')")
    run_command("01,05,09", status=1)
    text = read_page_text()
    assert "Failed in 05_tiny 05_tiny.ipynb failed. ValueError: <b>no</b>" in text
    assert "Ran 01_tiny Failed 05_tiny Not reached 09_tiny" in text
    assert "Traceback (most recent call last)" in text
    assert "Failed in 05_tiny" in run_command("01")
    write_cell("05", get_source("05"))
    run_command("05")
    assert "Ran 05_tiny Ran in an earlier command 01_tiny" in read_page_text()
    assert not re.search("Failed|Traceback", read_page_text())


def test_killed_command_leaves_a_report_that_says_so():
    # The copy is the directory as a kill at that moment would leave it.
    write_cell("05", "import shutil; shutil.copytree('runs/quick', 'killed')")
    run_command("01,05")
    shutil.rmtree(PRIMARY)
    shutil.copytree("killed", PRIMARY)
    assert "Unfinished at 05_tiny" in read_overview()
    run_command("01")
    assert "Interrupted in 05_tiny Its command was killed." in read_overview()


def test_invalid_settings_leave_the_earlier_run_and_say_so():
    run_command("01")
    files = read_files(PRIMARY)
    assert "is of an earlier run" in run_command("01", {"expect.nobody.fp_all.max": 1}, status=2)
    assert read_files(PRIMARY) == files


@pytest.mark.parametrize(
    ("source", "status"),
    [
        ("from nbsupport.errors import SoundnessError; raise SoundnessError('refuted')", 1),
        (
            "print('detector,min_slack,n_attacked,n_evaded\\nx,1,9,1', "
            "file=open('runs/quick/soundness.csv', 'w'), flush=True)",
            0,
        ),
    ],
    ids=["exception", "table"],
)
def test_refuted_certificate_withholds_every_certified_figure(source, status):
    run_command("05")
    assert "robust_certified" in read_page_text()
    write_cell("01", source)
    run_command("01", status=status)
    assert "Soundness check failed" in read_overview()
    assert "robust_certified" not in read_page_text()


def test_rates_of_zero_images_are_not_given_as_numbers():
    run_command(
        "05", {"attacks": {"suites": ["hard"], "only": ["SmallPGD-1/255"], "hard_eps": ["1/255"]}}
    )
    text = read_page_text()
    assert "No attack of the headline suite succeeded" in text
    assert not re.search(r"\bnan\b|% of 0\b", text, re.IGNORECASE)


def test_findings_start_with_the_worst_case_and_explain_a_sorted_table():
    study = create_study()
    tuning = study.scores.tune_detectors(["max_softmax", "sieve_median", "bright"])
    study.save_results(tuning)
    rates = pd.DataFrame({"detector": list(tuning.rules), "robust_adaptive": [10.0, 30.0, 20.0]})
    intervals = {"robust_adaptive_low": 1, "robust_adaptive_high": 99, "n_robust_adaptive": 10}
    study.save_table("summary", rates.assign(**intervals))
    findings, by_class, *_ = summarise_findings(study.directory, study.settings)
    assert findings.key_figures[0].percentage == 30
    assert list(findings.table.cells.index) == ["sieve_median", "bright", "max_softmax", "cnn_only"]
    for table in (findings.table, by_class.table):
        assert all(table.legend[name] for name in [table.cells.index.name, *table.cells])
