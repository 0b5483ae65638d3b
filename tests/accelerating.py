"""Taking an accelerator's branches on the device at hand."""

import contextlib
from unittest import mock

import jax

from jaxattn._numerics import batching


@contextlib.contextmanager
def accelerator(budget=1e8, platform="gpu"):
    """`budget` is the bytes of a batch. A small one makes small jobs split as large ones do."""
    jax.clear_caches()
    try:
        with (
            mock.patch("jax.default_backend", return_value=platform),
            mock.patch.object(batching, "_MOST_BYTES", budget),
        ):
            yield
    finally:
        jax.clear_caches()


def on_both(work, **settings):
    """Return what an accelerator's branches give, and then what the CPU's do."""
    with accelerator(**settings):
        found = work()
    with jax.default_device(jax.local_devices(backend="cpu")[0]):
        return found, work()
