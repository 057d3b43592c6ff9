"""report.html: what happened in a run, its findings and its executed notebooks."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path

from nbsupport.errors import InputError
from nbsupport.storage import write_atomically
from nbsupport.study.config.paths import NOTEBOOK_PATHS
from nbsupport.study.config.settings import Settings
from nbsupport.study.output import pages
from nbsupport.study.output.chapters import Chapter, get_notebook_path, render_chapter
from nbsupport.study.output.expectations import Gate
from nbsupport.study.output.findings import summarise_findings
from nbsupport.study.output.overview import NotebookStatus, Overview, Plan, summarise_run

REPORT_FILE, STATUS_FILE = "report.html", "run_status.json"


def _read_statuses(path: Path) -> dict[str, NotebookStatus]:
    """Read each notebook's status, by number. One that is still running belongs to a killed run."""
    try:
        entries = json.loads(path.read_bytes()).items()
        statuses = {key: NotebookStatus(**entry) for key, entry in entries if key in NOTEBOOK_PATHS}
    except FileNotFoundError:
        return {}
    except (AttributeError, TypeError, ValueError) as error:
        raise InputError(f"{path} is corrupt ({error}). Delete it, and run again.") from error
    killed = NotebookStatus("interrupted", "Its command was killed.")
    return {key: killed if item.state == "running" else item for key, item in statuses.items()}


class Report:
    """Keeps the report in `directory` true while a command executes the notebooks of `plan`.

    The page is rewritten before each notebook, so a killed command leaves one that says so. The
    notebooks' statuses are stored, so a failure stays in it until that notebook has finished.
    """

    def __init__(self, directory: Path, settings: Settings, gate: Gate, plan: Plan) -> None:
        self._directory, self._settings, self._gate, self._plan = directory, settings, gate, plan
        self._statuses = _read_statuses(directory / STATUS_FILE)
        self._started_numbers: set[str] = set()
        self._chapters: dict[str, Chapter] = {}

    def _set_status(self, number: str, status: NotebookStatus) -> None:
        self._statuses[number] = status
        self._chapters.pop(number, None)
        entries = {key: asdict(value) for key, value in sorted(self._statuses.items())}
        write_atomically(self._directory / STATUS_FILE, json.dumps(entries, indent=2) + "\n")

    @contextmanager
    def track_notebook(self, number: str) -> Iterator[None]:
        """Record how the block that executes the notebook `number` ends."""
        self._started_numbers.add(number)
        self._set_status(number, NotebookStatus("running"))
        try:
            self.write_page()
            yield
        except KeyboardInterrupt:
            self._set_status(number, NotebookStatus("interrupted", "Its command was interrupted."))
            raise
        except Exception as error:
            self._set_status(number, NotebookStatus("failed", str(error)))
            raise
        self._set_status(number, NotebookStatus("done"))

    def _render_chapters(self) -> list[Chapter]:
        """Render each notebook's last failed attempt if it left a copy, or its finished copy."""
        for number in self._statuses.keys() - self._chapters.keys():
            paths = [get_notebook_path(self._directory, number)]
            if self._statuses[number].state == "failed":
                paths.insert(0, get_notebook_path(self._directory, number, is_finished=False))
            if path := next(filter(Path.exists, paths), None):
                self._chapters[number] = render_chapter(path, NOTEBOOK_PATHS[number].stem)
        return [self._chapters[number] for number in sorted(self._chapters)]

    def write_page(self) -> Overview:
        """Write the report from the tables and notebooks as they stand, and return its overview."""
        directory, settings = self._directory, self._settings
        outcomes = self._gate.evaluate_run(directory)
        overview = summarise_run(
            directory, settings, self._plan, self._statuses, self._started_numbers, outcomes
        )
        pages.write_page(
            directory / REPORT_FILE,
            name=settings.name,
            overview=overview,
            findings=summarise_findings(
                directory, settings, overview.missing_detectors, overview.is_unsound
            ),
            chapters=self._render_chapters(),
        )
        return overview
