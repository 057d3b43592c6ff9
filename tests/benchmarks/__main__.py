"""`make bench`: speed relative to other libraries and to the network's passes, in one run."""

import os
import re
import time
from pathlib import Path
from typing import Annotated

import pandas as pd
import torch
import typer

import nbsupport
from nbsupport.models.precision import has_native_bfloat16
from tests.benchmarks import (
    attacks,
    autoattack,
    cuda,
    growth,
    interfaces,
    overhead,
    peers,
    robust,
    subset_scanning,
    surrogates,
    timing,
)

BENCHMARKS = {
    "notebooks": interfaces.benchmark_notebooks,
    "start_up": interfaces.benchmark_start_up,
    "attacks": attacks.benchmark_attack_families,
    "networks": attacks.benchmark_other_networks,
    "universal": attacks.benchmark_paper_suite,
    "cw": attacks.benchmark_cw_convergence,
    "subset": subset_scanning.benchmark_subset_scanning,
    "peers": peers.benchmark_peer_libraries,
    "autoattack": autoattack.benchmark_autoattack,
    "cuda": cuda.benchmark_cuda,
    "pgd": overhead.benchmark_pgd,
    "fgsm": overhead.benchmark_fgsm,
    "fused": overhead.benchmark_fused,
    "robust": robust.benchmark_robust_detection,
    "training": overhead.benchmark_training,
    "scoring_growth": growth.benchmark_detectors,
    "attack_growth": growth.benchmark_attacks,
    "memory": growth.benchmark_memory,
    "surrogates": surrogates.benchmark_surrogates,
    "explorer": interfaces.benchmark_explorer,
    "scan": interfaces.benchmark_scan,
}
DEFAULT_PARTS = "attacks,cuda,pgd,fgsm,fused,robust"
PAGE_PATH = Path(__file__).parents[2] / "docs" / "benchmarks.md"


def _describe_hardware(part):
    cpu_info = Path("/proc/cpuinfo")
    names = re.findall(r"model name\s*: (.*)", cpu_info.read_text()) if cpu_info.exists() else []
    processor = f"{os.cpu_count()} cores" + (f" of {names[0]}" if names else "")
    if part == "cuda":
        return f"{torch.cuda.get_device_name()}, {processor}"
    bfloat16 = "with" if has_native_bfloat16(torch.device("cpu")) else "without"
    return f"{processor} {bfloat16} bfloat16, thread count {torch.get_num_threads()}"


def _replace_table(part, text):
    """Replace what the manual's page has between the two comments that name `part`."""
    marker = f"<!-- bench: {part} -->"
    before, _, after = PAGE_PATH.read_text().split(marker)
    PAGE_PATH.write_text(f"{before}{marker}\n{text}\n{marker}{after}")


def main(
    profile: Annotated[str, typer.Option(help="Profile of the network and images.")] = "quick",
    images: int = 128,
    parts: Annotated[
        str, typer.Option(help=f"Comma-separated: {', '.join(BENCHMARKS)}; or all.")
    ] = DEFAULT_PARTS,
    cpu_time: Annotated[bool, typer.Option(help="For a busy machine; use one thread.")] = False,
    write: Annotated[bool, typer.Option(help="Replace the tables of docs/benchmarks.md.")] = False,
):
    study, clock = nbsupport.Study(profile), "Wall time"
    if cpu_time:
        timing.read_clock, clock = time.process_time, "CPU time"
    for part in BENCHMARKS if parts == "all" else parts.split(","):
        rows = pd.DataFrame(BENCHMARKS[part](study, images), dtype=object).to_dict("records")
        if not rows:
            continue
        lines = [timing.format_row(row, with_header=not index) for index, row in enumerate(rows)]
        options = f"--parts {part} --profile {profile} --images {images}"
        caption = f"`{options}`. {clock}; {_describe_hardware(part)}; torch {torch.__version__}."
        print(text := "\n".join([*lines, "", caption]), end="\n\n", flush=True)
        if write:
            _replace_table(part, text)


typer.run(main)
