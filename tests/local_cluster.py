"""A real Dask scheduler and worker processes, on loopback."""

import contextlib
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest


class Cluster:
    """`address` is the scheduler's, and `workers` are the processes started so far."""

    def __init__(self, folder):
        self.folder, self.workers, self.processes = folder, [], []

    def _start(self, program, *arguments, **environment):
        # Workers can import the tests' functions.
        folders = (Path(__file__).parent, Path(__file__).parent / "package")
        paths = [*map(str, folders), *filter(None, [os.environ.get("PYTHONPATH")])]
        environment = {**os.environ, "PYTHONPATH": os.pathsep.join(paths), **environment}
        command = [sys.executable, "-m", f"distributed.cli.dask_{program}", *arguments]
        command += ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
        with (self.folder / f"{program}-{len(self.processes)}.log").open("w") as log:
            self.processes.append(
                subprocess.Popen(command, env=environment, stdout=log, stderr=log, cwd=self.folder)
            )
        return self.processes[-1]

    def start_scheduler(self):
        file = self.folder / "scheduler.json"
        self.process = self._start("scheduler", "--port", "0", "--scheduler-file", str(file))
        while True:
            assert self.process.poll() is None, f"the scheduler ended; see {self.folder}"
            with contextlib.suppress(OSError, ValueError):
                self.address = json.loads(file.read_text())["address"]
                return
            time.sleep(0.05)

    def client(self):
        from distributed import Client

        return Client(self.address, set_as_default=False)

    def add_workers(self, count, **environment):
        options = ["--nthreads", "1", "--no-nanny", "--memory-limit", "0"]
        options += ["--local-directory", str(self.folder)]
        for _ in range(count):
            self.workers.append(self._start("worker", self.address, *options, **environment))
        if alive := sum(worker.poll() is None for worker in self.workers):
            with self.client() as client:
                client.wait_for_workers(alive, timeout=120)


@contextlib.contextmanager
def local_cluster(folder, workers=2):
    cluster = Cluster(folder)
    try:
        cluster.start_scheduler()
        cluster.add_workers(workers)
        yield cluster
    finally:
        for process in reversed(cluster.processes):
            process.kill()
            process.wait()


@pytest.fixture(scope="module")
def scheduler(tmp_path_factory):
    """A scheduler with two workers, shared by a module's tests."""
    with local_cluster(tmp_path_factory.mktemp("cluster")) as cluster:
        yield cluster
