"""Real dask, S3, Azure and PostgreSQL processes on loopback, for the benchmarks and the tests."""

import base64
import json
import os
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from itertools import count
from pathlib import Path

import fsspec
from distributed import Client

LOOPBACK = "127.0.0.1"


def until(condition, seconds=90):
    """Wait for a true value, and return it."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"still waiting after {seconds} s")
        time.sleep(0.05)
    return value


def free_port():
    with socket.create_server((LOOPBACK, 0)) as server:
        return server.getsockname()[1]


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex((LOOPBACK, port)) == 0


class KillableCluster:
    """`dask scheduler` and `dask worker` processes, with no nanny to bring them back."""

    def __init__(self, folder, n_workers=2):
        self.folder = Path(folder)
        self.folder.mkdir(parents=True)
        self.workers, self._names = {}, count()
        file = self.folder / "scheduler.json"
        self.scheduler = self._dask("scheduler", "--port", "0", "--scheduler-file", file)
        until(lambda: file.exists() and file.read_text().endswith("}"))
        self.address = json.loads(file.read_text())["address"]
        self.client = Client(self.address, set_as_default=False)
        self.add_workers(n_workers)

    def add_workers(self, n):
        for _ in range(n):
            name = f"worker-{next(self._names)}"
            options = "--name", name, "--nthreads", "1", "--no-nanny", "--memory-limit", "2GB"
            self.workers[name] = self._dask("worker", self.address, *options)
        until(lambda: set(self.names().values()) == self.workers.keys())

    def add_crowd(self, n):
        """Several workers in one process."""
        options = {"nthreads": 1, "host": LOOPBACK, "dashboard_address": f"{LOOPBACK}:0"}
        spec = {
            str(next(self._names)): {"cls": "distributed.Worker", "opts": options} for _ in range(n)
        }
        self.workers[min(spec)] = self._start("spec", self.address, "--spec", json.dumps(spec))

    def names(self):
        workers = self.client.scheduler_info(n_workers=-1)["workers"]
        return {address: worker["name"] for address, worker in workers.items()}

    def kill(self, *names):
        for process in [self.workers.pop(name) for name in names]:
            process.kill()
            process.wait()

    def kill_scheduler(self):
        self.client.close()
        self.scheduler.kill()
        self.scheduler.wait()

    def close(self):
        self.kill_scheduler()
        self.kill(*self.workers)

    def logs(self):
        return (self.folder / "log").read_text()

    def _dask(self, role, *options):
        private = "--host", LOOPBACK, "--no-dashboard", "--dashboard-address", f"{LOOPBACK}:0"
        return self._start(role, *options, *private)

    def _start(self, *arguments):
        with (self.folder / "log").open("a") as log:
            return subprocess.Popen(
                [sys.executable, "-m", "dask", *arguments],
                cwd=self.folder,
                env={**os.environ, "DASK_TEMPORARY_DIRECTORY": str(self.folder)},
                stdout=log,
                stderr=log,
            )


@contextmanager
def s3_server(command, port, **environment):
    """Run `command`, make the bucket "test", and yield the storage options that reach it."""
    options = {"key": "test-key-id", "secret": "test-secret-value"}
    credentials = {"AWS_ACCESS_KEY_ID": options["key"], "AWS_SECRET_ACCESS_KEY": options["secret"]}
    options |= {
        "endpoint_url": f"http://{LOOPBACK}:{port}",
        "client_kwargs": {"region_name": "us-east-1"},
    }
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(
        command, env={**os.environ, **credentials, **environment}, **quiet
    ) as server:
        try:
            until(lambda: is_listening(port))
            fsspec.filesystem("s3", **options).call_s3("create_bucket", Bucket="test")
            yield options
        finally:
            server.kill()


@contextmanager
def azure_server(program):
    """Run Azurite, make the container "test", and yield the storage options that reach it."""
    account, key, port = "dgdtest", base64.b64encode(b"test-key-value").decode(), free_port()
    command = [program, "--blobHost", LOOPBACK, "--blobPort", str(port), "--silent"]
    command += ["--inMemoryPersistence", "--disableTelemetry", "--skipApiVersionCheck"]
    options = {
        "connection_string": f"DefaultEndpointsProtocol=http;AccountName={account};"
        f"AccountKey={key};BlobEndpoint=http://{LOOPBACK}:{port}/{account};"
    }
    environment = {**os.environ, "AZURITE_ACCOUNTS": f"{account}:{key}"}
    with (
        tempfile.TemporaryDirectory() as folder,
        subprocess.Popen(command, cwd=folder, env=environment, stdout=subprocess.DEVNULL) as server,
    ):
        try:
            until(lambda: server.poll() is not None or is_listening(port))
            if server.poll() is not None:
                raise RuntimeError(f"{program} ended with status {server.returncode}")
            fsspec.filesystem("az", **options).mkdir("test")
            yield options
        finally:
            server.kill()


def postgres_programs():
    """Return the folder of PostgreSQL's server, which Debian keeps off the PATH, or None."""
    found = shutil.which("initdb") or max(
        Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=""
    )
    return Path(found).resolve().parent if found else None


@contextmanager
def postgres_server(programs):
    """Run PostgreSQL in a temporary folder, and yield the options that connect to it."""
    port, password = free_port(), secrets.token_hex()
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "password").write_text(password)
        process = {"cwd": folder, "stdout": subprocess.DEVNULL}
        if os.geteuid() == 0:  # it refuses to run as root
            process["user"] = "nobody"
            for path in folder, Path(folder, "password"):
                shutil.chown(path, "nobody")
        setup = "-U", "test", "--pwfile=password", "--auth=scram-sha-256", "-E", "UTF8"
        subprocess.run(
            [programs / "initdb", "-D", "data", *setup, "--no-locale", "--no-sync"],
            check=True,
            **process,
        )
        address = "-h", LOOPBACK, "-p", str(port)
        command = [programs / "postgres", "-D", "data", *address, "-k", "", "-F"]
        ready = [programs / "pg_isready", "-q", *address]
        with subprocess.Popen([*command, "--log_min_messages=fatal"], **process) as server:
            try:
                until(lambda: server.poll() is not None or subprocess.call(ready) == 0)
                if server.poll() is not None:
                    raise RuntimeError(f"PostgreSQL ended with status {server.returncode}")
                login = {"user": "test", "password": password, "dbname": "postgres"}
                yield {"host": LOOPBACK, "port": port, **login}
            finally:
                server.send_signal(signal.SIGINT)  # unlike a kill, this ends its children too
