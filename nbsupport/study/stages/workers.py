"""Forked worker processes, for small tensors, on which torch's own threads gain little."""

import multiprocessing
import os
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from multiprocessing.connection import wait
from typing import Any

import torch
from threadpoolctl import threadpool_limits

from nbsupport.progress import show_progress

MAX_WORKERS = 8
Task = Callable[[], object]


def count_workers(task_count: int) -> int:
    """Return how many workers to fork for `task_count` tasks; 0 where threads are the better use.

    Autograd fails after a fork if there is an accelerator, and macOS's libraries may crash.
    """
    thread_count = torch.get_num_threads()
    worker_count = min(thread_count, task_count, MAX_WORKERS)
    can_fork = sys.platform == "linux" and not torch.accelerator.is_available()
    return worker_count if can_fork and worker_count >= max(2, thread_count / 4) else 0


def _take_tasks(tasks: Sequence[Task], next_index: Any, parent_id: int) -> None:
    """Run `tasks[next_index]` until none is left, one fails, or the parent has been killed."""
    sys.stdout = sys.stderr = open(os.devnull, "w")  # noqa: SIM115
    torch.set_num_threads(1)  # the parent's thread pools do not survive a fork
    with threadpool_limits(1), suppress(Exception):
        while os.getppid() == parent_id:
            with next_index.get_lock():
                index, next_index.value = next_index.value, next_index.value + 1
            if index >= len(tasks):
                return
            tasks[index]()


def run_in_workers(tasks: Sequence[Task], label: str) -> None:
    """Run `tasks` for the files that they write, if `count_workers` allows any worker.

    Results and errors are discarded. The caller then runs what is missing, and so gets the error.
    """
    if not (worker_count := count_workers(len(tasks))):
        return
    context = multiprocessing.get_context("fork")
    next_index = context.Value("i", 0)
    arguments = tasks, next_index, os.getpid()
    workers = [context.Process(target=_take_tasks, args=arguments) for _ in range(worker_count)]
    try:
        for worker in workers:
            worker.start()
        for index in show_progress(range(len(tasks)), label):
            # A worker takes its next index when it has finished a task.
            while next_index.get_obj().value <= index + worker_count:
                if not (sentinels := [item.sentinel for item in workers if item.is_alive()]):
                    return
                wait(sentinels, timeout=0.2)
    finally:
        for worker in filter(context.Process.is_alive, workers):
            worker.kill()
            worker.join()
