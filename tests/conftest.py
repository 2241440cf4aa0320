import os
import re
import shutil
import signal
import sys
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import dask
import pytest
from distributed import Client
from hypothesis import HealthCheck, settings

import dgd
from benchmarks.processes import (
    LOOPBACK,
    azure_server,
    free_port,
    postgres_programs,
    postgres_server,
    s3_server,
)
from dgd import thresholds

os.environ["AWS_EC2_METADATA_DISABLED"] = "true"  # S3 clients get explicit test credentials

signal.signal(signal.SIGINT, signal.default_int_handler)  # a background shell ignores Ctrl-C
pytest.register_assert_rewrite("calls")  # the conformance test asserts there

settings.register_profile(
    "dgd", derandomize=True, deadline=None, max_examples=25, suppress_health_check=list(HealthCheck)
)
settings.load_profile("dgd")


QUICK_CASES, SERVERS = 2, {"cluster", "s3", "azure", "postgres"}


@pytest.hookimpl(tryfirst=True)  # before `-m` selects
def pytest_collection_modifyitems(items):
    """Also mark as slow the tests that need a server, and all but the first cases of the others."""
    cases = Counter()
    for item in items:
        if not item.get_closest_marker("slow"):
            test, _, case = item.nodeid.partition("[")
            if SERVERS & {*item.fixturenames, *re.split(r"\W", case)} or cases[test] == QUICK_CASES:
                item.add_marker(pytest.mark.slow)
            else:
                cases[test] += 1


@pytest.fixture(scope="session")
def two_workers():
    cluster = dgd.local_cluster(2, threads_per_worker=1)
    with cluster, Client(cluster, set_as_default=False) as client:
        yield client


@pytest.fixture(scope="session")
def s3():
    """The storage options of a moto server on loopback, which has the bucket "test"."""
    port = free_port()
    command = [sys.executable, "-m", "moto.server", "-H", LOOPBACK, "-p", str(port)]
    with s3_server(command, port) as options:
        yield options


@pytest.fixture(scope="session")
def azure():
    """The storage options of an Azurite server on loopback, which has the container "test"."""
    if not (program := shutil.which("azurite-blob")):
        pytest.skip("azurite-blob, of the npm package azurite, is not on PATH")
    with azure_server(program) as options:
        yield options


@pytest.fixture(scope="session")
def postgres():
    """The options that connect to a PostgreSQL server on loopback."""
    if not (programs := postgres_programs()):
        pytest.skip("PostgreSQL's initdb is not installed")
    with postgres_server(programs) as options:
        yield options


@contextmanager
def using(client):
    with dask.config.set(scheduler=client):
        yield client


@pytest.fixture
def client(two_workers):
    with using(two_workers):
        yield two_workers


@pytest.fixture(params=["threads", "cluster"])
def anywhere(request):
    """On the cluster the cache is off, so that even small data makes every pass there."""
    if request.param == "threads":
        yield
    else:
        with using(request.getfixturevalue("two_workers")), dask.config.set({"dgd.cache": False}):
            yield


@pytest.fixture
def small_blocks(monkeypatch):
    """Blocks of 16 rows, so that small data is split and merged as large data is."""
    monkeypatch.setattr(thresholds, "BLOCK_BYTES", 1)
    monkeypatch.setattr(thresholds, "TILE_ROWS", 16)


@pytest.fixture
def reference_data():
    folder = Path(os.environ.get("DGD_REFERENCE_DATA", "/nonexistent"))
    if not folder.is_dir():
        pytest.skip("DGD_REFERENCE_DATA does not name a folder of reference data")
    return folder
