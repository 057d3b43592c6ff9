"""The `nbsupport` command. Heavy imports wait until the settings are known to be valid."""

import logging
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NoReturn

import typer

from nbsupport.errors import InputError, require

if TYPE_CHECKING:
    from nbsupport.study.config.settings import Settings

EXIT_FAILED, EXIT_INVALID_INPUT, EXIT_UNEXPECTED_RESULT = 1, 2, 3
app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)

Profile = Annotated[str, typer.Argument(help="A YAML file, or a shipped profile's name.")]
Out = Annotated[Path | None, typer.Option(help="The run's directory. Default: runs/PROFILE.")]
Assignments = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Change a setting, such as training.epochs=3."),
]


@app.callback()
def main() -> None:
    """A study of how to detect adversarial images."""
    logging.getLogger("papermill").setLevel(logging.ERROR)


def _exit_with_error(error: object, status: int) -> NoReturn:
    typer.echo(f"Error: {error}", err=True)
    raise typer.Exit(status)


@contextmanager
def _report_input_errors() -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        raise  # typer ends quietly, as `| head` expects
    except (InputError, OSError) as error:
        _exit_with_error(error, EXIT_INVALID_INPUT)


def _load_settings(profile: str, assignments: list[str] | None, **options: Any) -> "Settings":
    from nbsupport.study.config.profiles import load_settings, parse_assignments

    overrides = {key: value for key, value in options.items() if value}
    return load_settings(profile, parse_assignments(assignments or []) | overrides)


@app.command()
@_report_input_errors()
def run(
    profile: Profile,
    out: Out = None,
    only: Annotated[
        list[str] | None, typer.Option(help="Notebooks to run, such as 04 or 01,02.")
    ] = None,
    assignments: Assignments = None,
) -> None:
    """Execute a profile's notebooks in order, and write its tables and report."""
    notebooks = only and [name.strip() for name in ",".join(only).split(",")]
    settings = _load_settings(profile, assignments, out=out, notebooks=notebooks)

    from nbsupport.study.commands.run import NotebookError, run_study
    from nbsupport.study.output.expectations import describe_failures
    from nbsupport.study.output.headline import format_headline_table
    from nbsupport.study.output.report import REPORT_FILE
    from nbsupport.study.study import Study

    study = Study(settings)
    try:
        overview = run_study(study, _load_settings(profile, assignments).notebooks)
    except NotebookError as error:
        _exit_with_error(error, EXIT_FAILED)
    paragraphs = [
        format_headline_table(study.directory, overview.is_unsound),
        "\n".join(outcome.description for outcome in overview.outcomes if outcome.is_met),
        "\n".join(f"{notice.title}. {notice.text}" for notice in overview.notices),
        f"Report: {study.directory / REPORT_FILE}",
    ]
    typer.echo("".join(f"\n{text}\n" for text in paragraphs if text), nl=False)
    if message := describe_failures(overview.outcomes):
        _exit_with_error(message, EXIT_UNEXPECTED_RESULT)


@app.command()
@_report_input_errors()
def scan(
    run_directory: Annotated[
        Path, typer.Argument(metavar="RUN_DIR", help="The directory of a finished run.")
    ],
    paths: Annotated[list[Path], typer.Argument(metavar="FILES_OR_DIRECTORIES...")],
    detector: Annotated[str, typer.Option(help="A row of the run's summary.csv.")] = "fused",
    preprocessed: Annotated[
        bool,
        typer.Option("--preprocessed", help="Do not scale or crop files of the network's size."),
    ] = False,
    certify: Annotated[
        bool, typer.Option(help="Compute certified_radius, which takes far longer than a score.")
    ] = True,
) -> None:
    """Check image files with a run's network and detector. CSV goes to stdout."""
    from nbsupport.study.commands.scan import Scanner

    output = sys.stdout
    output.reconfigure(encoding="utf-8", errors="surrogateescape")  # type: ignore[union-attr]
    with redirect_stdout(sys.stderr):  # a user's model may print
        counts = Scanner(run_directory, detector, preprocessed, certify).write_csv(
            paths, output, on_error=lambda error: typer.echo(f"Error: {error}", err=True)
        )
    typer.echo(counts.format_summary(), err=True)
    if counts.error_count:
        raise typer.Exit(EXIT_FAILED)
    require(counts.image_count, f"There is no readable image in {', '.join(map(str, paths))}.")


@app.command()
@_report_input_errors()
def sweep(
    profile: Profile,
    out: Out = None,
    scheduler: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="A Dask scheduler. Default: a local one.")
    ] = None,
    workers: Annotated[int | None, typer.Option(min=1, help="Local runs at a time.")] = None,
    threads: Annotated[int, typer.Option(min=1, help="Threads for each run.")] = 1,
    assignments: Assignments = None,
) -> None:
    """Run a profile's sweep.grid, and write one table and figure of means over the seeds."""
    settings = _load_settings(profile, assignments, out=out)

    from nbsupport.figures.text import format_rates
    from nbsupport.study.commands import sweep

    table, failures = sweep.run_sweep(settings, scheduler, workers, threads)
    for group, rows in table.groupby("group", sort=False):
        shown = format_rates(rows.drop(columns="group"), ["seeds", "fp_all", "sae_all", "hard_all"])
        typer.echo(f"\n{group}\n{shown.to_string()}")
    typer.echo(f"\nTable and figure: {settings.directory / 'sweep.csv'}, sweep.html")
    if failures:
        _exit_with_error(
            "\n  ".join(["Some runs failed or missed a bound:", *failures]), EXIT_FAILED
        )


@app.command()
@_report_input_errors()
def init(directory: Annotated[Path, typer.Argument(metavar="DIR")]) -> None:
    """Copy out the notebooks and profiles. Commands run in that directory then use the copies."""
    from nbsupport.study.config.paths import SHIPPED_DIRECTORY

    files = [*SHIPPED_DIRECTORY.glob("notebooks/*.ipynb"), *SHIPPED_DIRECTORY.glob("params/*.yaml")]
    copies = {path: directory / path.relative_to(SHIPPED_DIRECTORY) for path in sorted(files)}
    existing = [str(copy) for copy in copies.values() if copy.exists()]
    require(
        not existing, f"Nothing was copied, since it would overwrite {', '.join(existing[:3])}."
    )
    for path, copy in copies.items():
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, copy)
    typer.echo(
        f"Copied {len(copies)} files. In {directory}, try `nbsupport run quick` or `jupyter lab`."
    )
