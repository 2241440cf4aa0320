"""Run one call in a fresh process, under a watchdog on its resident memory."""

import json
import subprocess
import sys
import time

import psutil

_SCRIPT = """
import json, sys, time, dask, dgd
dask.config.set({{"dgd.memory": {budget}, "dgd.progress": False}})
path = {path!r}
{prepare}
started = time.perf_counter()
{call}
seconds = time.perf_counter() - started
peak = next(line for line in open("/proc/self/status") if line.startswith("VmHWM"))
print(json.dumps([seconds, int(peak.split()[1]) * 1024]))
"""


def measure(call, path, budget, cap=4e9, prepare=""):
    """(seconds, peak bytes). The process is killed, and this raises, if it passes `cap`."""
    script = _SCRIPT.format(call=call, path=str(path), budget=int(budget), prepare=prepare)
    with psutil.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as child:
        while child.poll() is None:
            if child.memory_info().rss > cap:
                child.kill()
                raise MemoryError(f"{call} passed its cap of {cap / 1e6:.0f} MB")
            time.sleep(0.02)
        seconds, peak = json.loads(child.stdout.read())
    if peak > cap:
        raise MemoryError(f"{call} peaked at {peak / 1e6:.0f} MB, over {cap / 1e6:.0f} MB")
    return seconds, peak
