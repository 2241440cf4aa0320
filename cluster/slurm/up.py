"""Run a scheduler, and ask Slurm for workers. Start it with sbatch, so that it outlives you:

sbatch --time=24:00:00 --wrap "python cluster/slurm/up.py CERTIFICATES --jobs 8 --cores 16"
"""

import argparse
import signal
import time
from pathlib import Path

import dask
from dask_jobqueue import SLURMCluster
from distributed import Security

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("certificates", type=Path, help="from tls/certificates.sh, on a shared disk")
parser.add_argument("--jobs", type=int, default=2, help="Slurm jobs, of one worker each")
parser.add_argument("--cores", type=int, default=8)
parser.add_argument("--memory", default="16GB")
parser.add_argument("--walltime", default="24:00:00")
parser.add_argument("--queue")
parser.add_argument("--interface", help="the network between the nodes, such as ib0")
parser.add_argument("--address-file", type=Path, default=Path("scheduler-address"))
options = parser.parse_args()

ca, cert, key = (str(options.certificates.resolve() / f"{n}.pem") for n in ("ca", "cert", "key"))
roles = "scheduler", "worker", "client"
security = Security(
    require_encryption=True,
    tls_ca_file=ca,
    **{f"tls_{role}_cert": cert for role in roles},
    **{f"tls_{role}_key": key for role in roles},
)
dask.config.set({"distributed.scheduler.worker-ttl": "30s"})
signal.signal(signal.SIGTERM, signal.default_int_handler)  # scancel ends the workers' jobs too

with SLURMCluster(
    n_workers=options.jobs,
    cores=options.cores,
    processes=1,
    memory=options.memory,
    walltime=options.walltime,
    queue=options.queue,
    interface=options.interface,
    security=security,
    protocol="tls://",
    scheduler_options={"dashboard_address": "127.0.0.1:0"},
    worker_extra_args=["--dashboard-address", "127.0.0.1:0"],
) as cluster:
    options.address_file.write_text(cluster.scheduler_address)
    try:
        while True:
            time.sleep(3600)
    except KeyboardInterrupt:
        options.address_file.unlink()
