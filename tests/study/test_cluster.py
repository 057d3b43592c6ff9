import os
import time
from functools import partial

import pytest
from distributed import Client, LocalCluster, get_worker

from nbsupport.study.commands import cluster
from nbsupport.study.commands.cluster import WorkerDiedError, connect_client, run_tasks


@pytest.mark.parametrize("worker_count", [1, 2])
def test_task_that_kills_its_worker_fails_no_other_task(worker_count):
    tasks = [partial(os._exit, 1), partial(int, "x"), *(partial(abs, -n) for n in range(2, 6))]
    with connect_client(None, worker_count) as client:
        outcomes = dict(run_tasks(client, tasks))
    assert isinstance(outcomes.pop(0), WorkerDiedError)
    assert isinstance(outcomes.pop(1), ValueError)
    assert outcomes == {2: 2, 3: 3, 4: 4, 5: 5}


def test_retry_is_abandoned_when_no_worker_returns(monkeypatch):
    monkeypatch.setattr(cluster, "WORKER_TIMEOUT_SECONDS", 1)
    options = {
        "host": "127.0.0.1",
        "protocol": "tcp",
        "dashboard_address": None,
        "processes": False,
    }
    with LocalCluster(n_workers=1, **options) as local_cluster, Client(local_cluster) as client:

        def close_worker():
            worker = get_worker()
            worker.loop.add_callback(worker.close, executor_wait=False)
            time.sleep(1)

        outcomes = dict(run_tasks(client, [partial(abs, -1), close_worker]))
    assert outcomes[0] == 1
    assert isinstance(outcomes[1], WorkerDiedError)
