"""The cluster recipes. Those that need root and system packages need DGD_SYSTEM_TESTS too."""

import os
import shutil
import socket
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import dask
import kubernetes_validate
import pytest
import yaml
from cases import ROOT
from distributed.cli import dask_scheduler, dask_worker

import dgd
from benchmarks.processes import LOOPBACK, free_port, until

TLS = ROOT / "cluster/tls"
SHORT = {"learning_rate": 0.01, "tol": 0, "max_iter": 5}
LONG = {**SHORT, "max_iter": 400}
system = pytest.mark.skipif(not os.environ.get("DGD_SYSTEM_TESTS"), reason="needs root")


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Starts a command in the test's folder. It is ended with the test."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    with ExitStack() as stack:

        def start(*command, **options):
            process = stack.enter_context(subprocess.Popen(command, text=True, **options))
            stack.callback(process.terminate)
            return process

        yield start


@pytest.fixture
def expected(start):
    """Makes certificates in `tls` and data in `d`. Returns a function for a local fit's coef_."""
    subprocess.run([TLS / "certificates.sh", "tls"], check=True, capture_output=True)
    data = dgd.make_regression(300_000, 10, random_state=0).to_zarr("d", chunk_rows=20_000)
    return lambda settings: dgd.LinearRegression(**settings).fit(data).coef_.tolist()


def submit(address, settings, *prefix):
    options = [f"--set={name}={value}" for name, value in settings.items()]
    command = "dgd", "submit", "d", "--scheduler", address, "--job", "job", *options
    subprocess.run([*prefix, TLS / "with-tls.sh", "tls", *command], check=True)
    return dgd.Job("job")


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl")
def test_tls_admits_only_holders_of_the_certificate(start, expected):
    up = "dgd", "cluster", "up", "--workers", "0", "--port", "0", "--dashboard-port", "0"
    address = (
        start(TLS / "with-tls.sh", "tls", *up, stdout=subprocess.PIPE).stdout.readline().strip()
    )
    assert address.startswith("tls://")
    start(TLS / "worker.sh", "tls", address, "--host", LOOPBACK)
    job = submit(address, SHORT)
    subprocess.run([TLS / "certificates.sh", "other"], check=True, capture_output=True)
    shutil.copy("tls/ca.pem", "other")
    stranger = [TLS / "with-tls.sh", "other", "dgd", "fit", "d", "--scheduler", address]
    assert subprocess.run(stranger, capture_output=True).returncode == 1
    assert job.result(timeout=120).coef_.tolist() == expected(SHORT)


@system
def test_three_hosts_and_a_cut_link(start, expected, request):
    """Each host is a network namespace. The bridge between them is inside the first."""
    hosts = [f"dgd-{os.getpid()}-{i}" for i in range(3)]

    def ip(line):
        subprocess.run(["ip", *line.split()], check=True)

    def on(index):
        return "ip", "netns", "exec", hosts[index]

    for host in hosts:
        ip(f"netns add {host}")
        request.addfinalizer(lambda host=host: ip(f"netns delete {host}"))
        ip(f"-n {host} link set lo up")
    ip(f"-n {hosts[0]} link add lan up type bridge")
    ip(f"-n {hosts[0]} address add 10.77.0.1/24 dev lan")
    for i in 1, 2:
        ip(f"-n {hosts[0]} link add port{i} type veth peer name lan netns {hosts[i]}")
        ip(f"-n {hosts[0]} link set port{i} master lan up")
        ip(f"-n {hosts[i]} address add 10.77.0.{i + 1}/24 dev lan")
        ip(f"-n {hosts[i]} link set lan up")
    up = "dgd", "cluster", "up", "--workers", "0", "--host", "10.77.0.1"
    scheduler = start(*on(0), TLS / "with-tls.sh", "tls", *up, stdout=subprocess.PIPE)
    address = scheduler.stdout.readline().strip()
    for i in 1, 2:
        start(*on(i), TLS / "worker.sh", "tls", address, "--nthreads", "1", "--death-timeout", "20")
    job = submit(address, LONG, *on(0))
    until(lambda: len(job.history()["loss"]))
    driver = job.status().worker
    port = f"-n {hosts[0]} link set port{int(driver.split(':')[1][-1]) - 1}"
    ip(f"{port} nomaster")  # packets vanish, and nobody is told
    until(lambda: job.status().worker not in (driver, None), seconds=120)
    ip(f"{port} master lan")
    assert job.result(timeout=120).coef_.tolist() == expected(LONG)


@system
def test_slurm(start, expected, tmp_path, monkeypatch):
    node = socket.gethostname().split(".")[0]
    Path("slurm.conf").write_text(f"""
        ClusterName=test
        SlurmctldHost={node}({LOOPBACK})
        SlurmctldPort={free_port()}
        SlurmdPort={free_port()}
        CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
        AuthInfo=socket={tmp_path}/munge
        StateSaveLocation={tmp_path}
        SlurmdSpoolDir={tmp_path}
        SlurmctldPidFile={tmp_path}/slurmctld.pid
        SlurmdPidFile={tmp_path}/slurmd.pid
        ProctrackType=proctrack/linuxproc
        SelectType=select/cons_tres
        SelectTypeParameters=CR_CPU
        SlurmdParameters=config_overrides
        NodeName={node} NodeAddr={LOOPBACK} CPUs=4 RealMemory=8000
        PartitionName=all Nodes=ALL Default=YES
    """)
    monkeypatch.setenv("SLURM_CONF", str(tmp_path / "slurm.conf"))
    Path("munge.key").write_bytes(os.urandom(128))
    Path("munge.key").chmod(0o600)
    files = [f"--{name}-file={tmp_path}/munge.{name}" for name in ("key", "pid", "seed")]
    start("munged", "--foreground", "--force", f"--socket={tmp_path}/munge", *files)
    until(Path("munge").exists)
    start("slurmctld", "-D")
    start("slurmd", "-D")

    def slurm(*command):
        return subprocess.run(command, capture_output=True, text=True).stdout.strip()

    until(lambda: slurm("sinfo", "-h", "-o", "%T") == "idle")
    recipe = f"python {ROOT}/cluster/slurm/up.py tls --cores 1 --memory 2GB --interface lo"
    scheduler = slurm("sbatch", "--parsable", "--wrap", f"exec {recipe}")
    try:
        file = Path("scheduler-address")
        job = submit(until(lambda: file.exists() and file.read_text()), SHORT)
        assert job.result(timeout=120).coef_.tolist() == expected(SHORT)
    finally:
        slurm("scancel", scheduler)
        until(lambda: not slurm("squeue", "-h"))


def test_the_kubernetes_manifests():
    objects = list(yaml.safe_load_all((ROOT / "cluster/kubernetes/dgd.yaml").read_text()))
    for each in objects:
        kubernetes_validate.validate(each, kubernetes_validate.utils.latest_version(), strict=True)
    settings, service, *deployments = objects
    scheduler, worker = (d["spec"]["template"]["spec"]["containers"][0] for d in deployments)
    parsed = [
        module.main.make_context("dask", container["command"][2:]).params
        for module, container in [(dask_scheduler, scheduler), (dask_worker, worker)]
    ]
    (port,) = service["spec"]["ports"]
    assert parsed[1]["scheduler"] == f"tls://{service['metadata']['name']}:{port['port']}"
    assert int(parsed[0]["port"]) == port["targetPort"]
    assert service["spec"]["selector"] == deployments[0]["spec"]["template"]["metadata"]["labels"]
    for name in settings["data"]:
        dask.config.get(name.removeprefix("DASK_").lower().replace("__", "."))  # dask knows it
