"""Running tasks on the workers of a Dask scheduler. Sweeps and fits share this layer."""

import contextlib
import functools
import itertools
import pickle
import queue
import threading
import time
import uuid
import warnings
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Any, NamedTuple, TypeVar

import jax

import jaxattn
from jaxattn._numerics import devices
from jaxattn.tables.table import InputError, listing

Shared = TypeVar("Shared")
Task = TypeVar("Task")
Result = TypeVar("Result")

# Seconds to wait for the scheduler, for a first worker, and for one to replace the last.
CONNECTING, STARTING, REPLACING = 5.0, 5.0, 120.0
_UNPACKING = threading.Lock()


class Worker(NamedTuple):
    """What a worker offers. `memory` is the bytes that one of its devices has."""

    threads: int
    platform: str
    devices: int
    memory: float


def _error(client: Any, complaint: str) -> InputError:
    address = client if isinstance(client, str) else client.scheduler.address
    return InputError(f"--scheduler {listing([address])}: {complaint}.")


def _other_version(worker: str, version: str | None, wanted: str) -> str:
    has = f"jaxattn {version}" if version else "no jaxattn"
    return f"the worker {worker} has {has}. Install jaxattn {wanted} for every worker"


def _check_workers(client: Any) -> None:
    # Nested, so that it travels as code, and runs where jaxattn is another or absent.
    def version() -> str | None:
        try:
            return __import__("jaxattn").__version__
        except ImportError:
            return None

    try:
        client.wait_for_workers(1, timeout=STARTING)
    except TimeoutError:
        raise _error(client, "it has no workers. Start some with `dask worker ADDRESS`") from None
    for worker, found in client.run(version, on_error="ignore").items():
        if found != jaxattn.__version__:
            raise _error(client, _other_version(worker, found, jaxattn.__version__))


@contextlib.contextmanager
def connected(scheduler: Any) -> Iterator[Any]:
    """Yield a Client whose workers have this jaxattn. One that was given is left open."""
    try:
        import distributed
    except ImportError:
        raise InputError(
            '--scheduler needs Dask. Install it with: pip install "jaxattn[cluster]"'
        ) from None
    with contextlib.ExitStack() as stack:
        client = scheduler
        if isinstance(scheduler, str) and scheduler.strip():
            try:
                client = distributed.Client(
                    scheduler.strip(), timeout=CONNECTING, set_as_default=False
                )
            except (OSError, ValueError, TypeError):
                raise _error(
                    scheduler,
                    "no Dask scheduler answers there. Give the address that `dask scheduler` "
                    "prints, such as tcp://127.0.0.1:8786",
                ) from None
            stack.callback(client.close)
        elif not isinstance(client, distributed.Client) or client.status != "running":
            raise InputError(
                f"--scheduler must be an address or an open Client, but is {scheduler!r}."
            )
        _check_workers(client)
        yield client


def _describe(dask_worker: Any) -> Worker:
    memory = devices.device_bytes()
    if jax.default_backend() == "cpu":
        memory = min(memory, dask_worker.memory_manager.memory_limit or memory)
    platform = jax.export.default_export_platform()
    return Worker(dask_worker.state.nthreads, platform, jax.local_device_count(), memory)


def workers(client: Any) -> list[Worker]:
    """Describe the workers that a connected client has now."""
    if found := list(client.run(_describe, on_error="ignore").values()):
        return found
    raise _error(client, "JAX starts on none of its workers. See their logs")


def _pack(value: object) -> bytes:
    """Pickle here: Dask would unpickle in threads where float64 arrays become float32."""
    import cloudpickle  # type: ignore[import-untyped]

    return cloudpickle.dumps(value)


@contextlib.contextmanager
def _sharing(client: Any, content: object) -> Iterator[str]:
    """Give content to each worker. The scheduler keeps it for those that join later."""
    import distributed

    class Parcel(distributed.WorkerPlugin):
        def __init__(self, packed: bytes) -> None:
            self.packed = packed

    def abandoned(dask_scheduler: Any) -> list[str]:
        names = [name for name in dask_scheduler.worker_plugins if name.startswith("jaxattn ")]
        return [name for name in names if name.split()[1] not in dask_scheduler.clients]

    def withdraw(name: str) -> None:
        with contextlib.suppress(OSError, ValueError, KeyError):
            if client.status == "running":
                client.unregister_worker_plugin(name)

    # A process that was killed could not withdraw its own.
    for name in client.run_on_scheduler(abandoned):
        withdraw(name)
    name = f"jaxattn {client.id} {uuid.uuid4().hex}"
    try:
        # A worker that dies just now is no loss, and one that lacks the parcel fails its tasks.
        with contextlib.suppress(OSError):
            client.register_plugin(Parcel(_pack(content)), name=name)
        yield name
    finally:
        withdraw(name)


def _perform(name: str, version: str, task: bytes) -> bytes:
    import distributed

    worker = distributed.get_worker()
    if version != jaxattn.__version__:
        complaint = _other_version(worker.address, jaxattn.__version__, version)
        raise InputError(f"--scheduler: {complaint}.")
    parcel = worker.plugins[name]
    with devices.Placement.for_float64().active():
        with _UNPACKING:
            if parcel.packed:
                parcel.content, parcel.packed = pickle.loads(parcel.packed), b""
        function, shared = parcel.content
        return _pack(function(shared, pickle.loads(task)))


class _Capacity:
    """The workers' threads, counted again each second as workers come and go."""

    def __init__(self, client: Any) -> None:
        self._client, self._threads = client, 0
        self._asked, self._seen = -float("inf"), time.monotonic()

    def threads(self) -> int:
        if (now := time.monotonic()) > self._asked + 1:
            if self._client.status != "running":
                raise OSError
            self._asked, self._threads = now, sum(self._client.nthreads().values())
            if self._threads:
                self._seen = now
            elif now > self._seen + REPLACING:
                raise _error(self._client, "all its workers have gone. Start some, and run again")
        return self._threads


def _finishing(
    client: Any, name: str, tasks: Iterable[Any]
) -> Generator[tuple[int, Any], None, None]:
    """Yield futures as they finish, with two in flight for each thread."""
    waiting, capacity = enumerate(tasks), _Capacity(client)
    flying: dict[int, Any] = {}
    finished: queue.SimpleQueue[int] = queue.SimpleQueue()
    label = f"jaxattn-{name.split()[-1]}"

    def report(index: int, _: object) -> None:
        finished.put(index)

    try:
        while True:
            with _reachable():
                room = max(2 * capacity.threads(), 1) - len(flying)
            for index, task in itertools.islice(waiting, max(room, 0)):
                arguments = name, jaxattn.__version__, _pack(task)
                with _reachable(), warnings.catch_warnings():
                    warnings.filterwarnings("ignore", "Sending large graph")
                    flying[index] = client.submit(_perform, *arguments, key=(label, index))
                flying[index].add_done_callback(functools.partial(report, index))
            if not flying:
                return
            try:
                index = finished.get(timeout=1)
            except queue.Empty:
                continue
            yield index, flying.pop(index)
    finally:
        for future in flying.values():
            future.release()


@contextlib.contextmanager
def _reachable() -> Iterator[None]:
    from concurrent.futures import CancelledError

    from distributed.client import ClosedClientError

    try:
        yield
    except (OSError, CancelledError, ClosedClientError):
        raise InputError(
            "--scheduler: the connection was lost. Restart the scheduler, and run again."
        ) from None


def _result(client: Any, future: Any) -> Any:
    from distributed import KilledWorker

    if future.status == "error":
        try:
            future.result()
        except KilledWorker:
            raise _error(
                client, "a task ended each worker that tried it. Give the workers more memory"
            ) from None
    with _reachable():
        packed = future.result()
    future.release()
    with jax.enable_x64(True):
        return pickle.loads(packed)


def run(
    scheduler: Any,
    function: Callable[[Shared, Task], Result],
    shared: Shared,
    tasks: Iterable[Task],
) -> Generator[tuple[int, Result], None, None]:
    """Yield `(index, function(shared, task))` for each task, as they finish.

    The function runs in float64, and what it raises is raised here. A lost worker's tasks run
    again on another. To stop early, close the iterator.

    Args:
        scheduler: The address of a Dask scheduler, or a `distributed.Client`.
        function: A function that can be pickled. Several threads of a worker may call it at once.
        shared: Sent to each worker once. All its tasks get the same object, so compiled code
            can be kept on it.
        tasks: Read only as workers need more.
    """
    with (
        connected(scheduler) as client,
        _sharing(client, (function, shared)) as name,
        contextlib.closing(_finishing(client, name, tasks)) as futures,
    ):
        for index, future in futures:
            yield index, _result(client, future)
