"""Generate docs/results.md, and the README's headline table, from the published tables."""

import re
import shutil
from functools import cache
from pathlib import Path
from typing import Annotated

import jinja2
import pandas as pd
import typer

from nbsupport.evaluation.paper import load_paper_results
from nbsupport.figures.text import format_interval
from nbsupport.study.config.profiles import load_settings

RESULTS_DIRECTORY = Path(__file__).parent
PROJECT_ROOT = RESULTS_DIRECTORY.parents[1]
FULL_PROFILES = {"mnist": "MNIST", "fashion_mnist": "Fashion-MNIST", "cifar10": "CIFAR-10"}
BENCHMARK_PROFILES = {**FULL_PROFILES, "quick": "`quick`"}
PROFILES = (*BENCHMARK_PROFILES, "unseen", "imagenet", "sieve_mnist", "sieve_imagenet")
UNPUBLISHED_TABLES = ("white_box_attempts", "by_image", "times")  # large, or not comparable
HEADLINE_PATTERN = re.compile(r"(?<=<!-- headline -->\n).*(?=<!-- /headline -->)", re.DOTALL)


@cache
def read_table(name: str, *index_columns: str) -> pd.DataFrame:
    """Read the published table `name`.csv, indexed by `index_columns`, which stay as columns."""
    table = pd.read_csv(RESULTS_DIRECTORY / f"{name}.csv")
    if not index_columns:
        return table
    return table.set_index(list(index_columns), drop=False).rename_axis([None] * len(index_columns))


def read_paper_table(name: str, dataset_name: str) -> pd.DataFrame:
    """Return the paper's table `name` for its main (first listed) network on `dataset_name`."""
    table = load_paper_results(name, dataset_name)
    return table[~table.index.duplicated()]


def read_summary(profile: str) -> pd.DataFrame:
    return read_table(f"{profile}/summary", "detector")


def read_worst_cases(profile: str) -> pd.DataFrame:
    """Return the summary and the undefended network's row, the most robust detector first."""
    table = pd.concat([read_summary(profile), read_table(f"{profile}/cnn_only", "detector")])
    ranking = ["robust_adaptive", "robust_oblivious", "standard_all"]
    return table.drop("fused_1").sort_values(ranking, ascending=False, kind="stable")


def list_profiles_with(table_name: str) -> dict[str, str]:
    """Return the title of each benchmark profile whose `table_name`.csv has any rows."""
    return {
        profile: title
        for profile, title in BENCHMARK_PROFILES.items()
        if (RESULTS_DIRECTORY / profile / f"{table_name}.csv").exists()
        and len(read_table(f"{profile}/{table_name}"))
    }


def format_number(value: float, digits: int = 1) -> str:
    """Format `value` with `digits` decimals and thousands separators, or as a dash if it is NaN."""
    return "–" if pd.isna(value) else f"{value:,.{digits}f}"


def main(
    runs: Annotated[
        Path | None, typer.Option(help="First publish the runs in this directory.")
    ] = None,
    check: Annotated[bool, typer.Option(help="Write nothing; fail if a page is stale.")] = False,
) -> None:
    for profile in PROFILES if runs else ():
        for table_path in Path(str(runs), profile).glob("*.csv"):
            (RESULTS_DIRECTORY / profile).mkdir(exist_ok=True)
            if table_path.stem not in UNPUBLISHED_TABLES:
                shutil.copy(table_path, RESULTS_DIRECTORY / profile)
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(RESULTS_DIRECTORY),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    templates.globals.update(
        FULL=FULL_PROFILES,
        BENCHMARKED=BENCHMARK_PROFILES,
        load_settings=load_settings,
        profiles_with=list_profiles_with,
        worst_cases=read_worst_cases,
        read=read_table,
        summary=read_summary,
        paper=read_paper_table,
        figure=format_interval,
    )
    templates.filters["f"] = format_number
    headline = templates.get_template("headline.md.j2").render()
    pages = {
        PROJECT_ROOT / "docs/results.md": templates.get_template("results.md.j2").render(),
        PROJECT_ROOT / "README.md": HEADLINE_PATTERN.sub(
            lambda _: headline, (PROJECT_ROOT / "README.md").read_text("utf-8")
        ),
    }
    for path, text in pages.items():
        if not check:
            path.write_text(text, "utf-8")
        elif path.read_text("utf-8") != text:
            raise SystemExit(f"{path} is stale. Run `make results`.")


if __name__ == "__main__":
    typer.run(main)
