"""A scheduler holds no more after many passes than after a few."""

from functools import partial

import numpy as np
import pandas as pd
import pytest

import dgd
from dgd import thresholds
from dgd.engine import executors
from dgd.engine.runner import Runner
from dgd.rows import Collected, Reduction


def held(client):
    def count(dask_scheduler):
        spans = dask_scheduler.extensions["spans"].spans.values()
        return {
            "groups": len(dask_scheduler.task_groups),
            "prefixes": len(dask_scheduler.task_prefixes),
            "tasks": len(dask_scheduler.tasks),
            "spans": len(spans),
            "groups of spans": sum(len(span.groups) for span in spans),
            "notes of spans": sum(len(s.metadata["collections"]) for s in spans if s.metadata),
        }

    return client.run_on_scheduler(count)


@pytest.mark.parametrize("kind", ["plain", "merged by workers", "bulky"])
def test_passes_leave_nothing_on_the_scheduler(kind, client, tmp_path, monkeypatch, small_blocks):
    monkeypatch.setattr(executors, "_GRAPHS_BETWEEN_TIDYING", 5)
    send = executors.Cluster.send

    def sent_at_once(cluster, value):  # else its note may reach the scheduler after the tidying
        sent = send(cluster, value)
        client.gather(cluster._sent[id(value)][2])
        return sent

    monkeypatch.setattr(executors.Cluster, "send", sent_at_once)
    if kind == "merged by workers":
        monkeypatch.setattr(thresholds, "LOCAL_MERGE_BYTES", -1)
    for name in "ab":
        pd.DataFrame({"x": np.arange(50.0)}).to_parquet(tmp_path / f"{name}.parquet")
    reduction = Reduction(
        "count", Collected, partial(Collected.add, function=len), is_bulky=kind == "bulky"
    )
    with Runner(dgd.open_dataset(tmp_path, features=["x"]).source) as runner:

        def after(n_passes):
            for _ in range(n_passes):
                assert sum(runner.reduce(reduction).items) == 100
            return held(client)

        early, late = after(10), after(50)
    grown = {name: late[name] - early[name] for name in late}
    assert grown.pop("tasks") < 20  # the last pass but one may still be on its way out
    assert max(grown.values()) <= 0, grown
