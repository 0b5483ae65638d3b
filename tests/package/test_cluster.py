"""Tasks and sweeps on a real scheduler and worker processes."""

import itertools
import os
import socket
import sys
import time
import uuid

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from comparisons import assert_frame_equal
from local_cluster import local_cluster, scheduler  # noqa: F401

import jaxattn
from jaxattn import cluster
from jaxattn.tables.table import InputError


def scaled(shared, task):
    name = shared.setdefault("name", uuid.uuid4())
    return jnp.asarray(1 + task * shared["scale"]), os.getpid(), name


def refusing(shared, task):
    raise FileNotFoundError(f"task {task}")


def waiting(shared, task):
    time.sleep(shared)
    return task


@pytest.mark.slow
def test_tasks_run_in_float64_with_one_copy_of_what_is_shared(scheduler):  # noqa: F811
    found = dict(cluster.run(scheduler.address, scaled, {"scale": jnp.array(1e-12)}, range(40)))
    assert [float(found[i][0]) for i in range(40)] == [1 + i * 1e-12 for i in range(40)]
    copies = {result[1:] for result in found.values()}
    assert sorted(pid for pid, _ in copies) == sorted(worker.pid for worker in scheduler.workers)


@pytest.mark.slow
def test_few_tasks_are_in_flight_and_nothing_is_left_behind(scheduler):  # noqa: F811
    tasks = itertools.count()
    with scheduler.client() as client:
        results = cluster.run(client, waiting, 0.01, tasks)
        assert all(index == task for index, task in itertools.islice(results, 10))
        results.close()
        assert next(tasks) <= 10 + 4
        plugins = client.run_on_scheduler(lambda dask_scheduler: [*dask_scheduler.worker_plugins])
        assert not any(name.startswith("jaxattn") for name in plugins)
        assert list(cluster.run(client, waiting, 0, [])) == []
        with pytest.raises(FileNotFoundError, match="task 7"):
            list(cluster.run(client, refusing, None, [7]))


@pytest.mark.slow
def test_workers_of_another_version_are_refused(scheduler, monkeypatch):  # noqa: F811
    monkeypatch.setattr(jaxattn, "__version__", "9.9")
    with pytest.raises(InputError, match=r"^--scheduler .* Install jaxattn 9\.9"):
        next(cluster.run(scheduler.address, waiting, 0, [1]))


def walk(scale, x, key):
    return jnp.log(x) + scale * jax.random.normal(key, (2,)).cumsum()


def sweep(**options):
    return jaxattn.sweep(walk, {"scale": [1, 2]}, random={"x": (-1, 9)}, draws=2000, **options)


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "tolerance"), [("float64", 1e-14), ("float32", 1e-5)])
def test_a_cluster_gives_the_same_table(scheduler, dtype, tolerance):  # noqa: F811
    found = sweep(scheduler=scheduler.address, dtype=dtype)
    assert_frame_equal(found, sweep(dtype=dtype), rtol=tolerance, atol=tolerance, nan_expected=True)


@pytest.mark.slow
def test_a_sweep_outlives_every_worker_that_began_it(tmp_path):
    with local_cluster(tmp_path) as own:

        def lose_workers(done, total):
            if done == 1000:
                own.workers[0].kill()
            elif done == 2000:
                own.workers[1].kill()
                own.workers[1].wait()
                own.add_workers(1, JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="2")

        stored = sweep(scheduler=own.address, chunk=50, out=tmp_path / "out", progress=lose_workers)
        assert [worker.poll() is None for worker in own.workers] == [False, False, True]
    assert_frame_equal(stored.read(), sweep(chunk=50), check_exact=True, nan_expected=True)


@pytest.mark.slow
def test_no_workers_and_a_lost_scheduler_are_reported(tmp_path, monkeypatch):
    monkeypatch.setattr(cluster, "STARTING", 0.2)
    monkeypatch.setattr(cluster, "REPLACING", 1)
    with local_cluster(tmp_path, workers=0) as own:
        with pytest.raises(InputError, match=r"^--scheduler .* no workers"):
            sweep(scheduler=own.address, out=tmp_path / "out")
        assert not (tmp_path / "out").exists()
        for lost, message in [(-1, "workers have gone"), (0, "connection was lost")]:
            own.add_workers(1)
            results = cluster.run(own.address, waiting, 0.05, itertools.count())
            next(results)
            own.processes[lost].kill()
            with pytest.raises(InputError, match=f"^--scheduler.* {message}"):
                list(results)


def test_an_address_where_nothing_listens(monkeypatch):
    monkeypatch.setattr(cluster, "CONNECTING", 0.3)
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        with pytest.raises(InputError, match=r"^--scheduler 127.* no Dask scheduler answers"):
            sweep(scheduler=f"127.0.0.1:{reserved.getsockname()[1]}")


@pytest.mark.parametrize("given", ["", " ", 8786, np.zeros(2), "bad://x", "tcp://127.0.0.1:port"])
def test_what_is_no_address(given):
    with pytest.raises(InputError, match=r"^--scheduler"):
        sweep(scheduler=given)


def test_a_missing_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "distributed", None)
    with pytest.raises(InputError, match=r"^--scheduler .*jaxattn\[cluster\]"):
        sweep(scheduler="anything")
