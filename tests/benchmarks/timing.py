"""Timers for functions and for subprocesses, and the format of their results."""

import math
import subprocess
import sys
import time
from contextlib import suppress

import psutil

read_clock = time.perf_counter  # `--cpu-time` replaces it


def time_functions(*functions, budget_seconds=10.0):
    """Return the result and the minimum time in seconds of each of `functions`.

    The calls are interleaved, so that background load affects all functions equally. There are up
    to five rounds, and no further round starts once `budget_seconds` is exceeded.
    """
    results, durations = {}, {function: [] for function in functions}
    for _ in range(5):
        for function in functions:
            start_time = read_clock()
            results[function] = function()
            durations[function].append(read_clock() - start_time)
        if sum(map(sum, durations.values())) > budget_seconds:
            break
    return [(results[function], min(durations[function])) for function in functions]


def _measure_memory(process):
    """Return the proportional set size, which counts forked pages once; off Linux, the RSS."""
    return process.memory_full_info().pss if psutil.LINUX else process.memory_info().rss


def measure_command(*arguments):
    """Return the time of `python *arguments`, and the peak memory of it and its descendants."""
    start_time, peak_bytes = time.perf_counter(), 0
    process = subprocess.Popen(
        [sys.executable, *arguments], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    )
    monitor = psutil.Process(process.pid)
    # Sampled, because a child's ru_maxrss is initialised to its parent's.
    while process.poll() is None:
        with suppress(psutil.NoSuchProcess):
            members = monitor, *monitor.children(recursive=True)
            peak_bytes = max(peak_bytes, sum(map(_measure_memory, members)))
        with suppress(subprocess.TimeoutExpired):
            process.wait(min(0.05 + (time.perf_counter() - start_time) / 100, 2))
    assert process.returncode == 0
    return {"seconds": time.perf_counter() - start_time, "peak_mb": peak_bytes / 2**20}


def format_row(row, with_header=False):
    """Return the dict `row` as a line of a Markdown table, after the table's header if asked."""

    def format_value(value):
        if isinstance(value, float):
            return "" if math.isnan(value) else f"{value:,.0f}" if value >= 1e3 else f"{value:.3g}"
        return "" if value is None else str(value)

    header = [key.replace("_", " ") for key in row]
    lines = [header, ["---"] * len(row)] if with_header else []
    lines.append(map(format_value, row.values()))
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)
