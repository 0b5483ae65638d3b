"""An eager call pads its trials. That changes no result, and spares most compiling."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from comparisons import assert_allclose

from jaxattn import ddm
from jaxattn._numerics import batching


def queries(count):
    rt, value, key = np.linspace(0.4, 3, count), np.linspace(-1, 1, count), jax.random.key(0)
    own = ddm.DDM(value, ddm.Constant(1.5 + value), non_decision=np.array([0.2]))
    plain = ddm.DDM(0.5, ddm.Constant(1.0))
    gaze = ddm.DDM(ddm.Piecewise(np.c_[value, -value], [0.5]), ddm.Constant(1.0))
    return {
        "density": lambda: own.log_prob(rt, rt > 1),
        "distribution": lambda: plain.cdf(rt, 1),
        "sample": lambda: plain.sample(key, count),
        "gaze": lambda: gaze.log_prob(rt, 1),
    }


@contextlib.contextmanager
def compilations():
    seen = []

    def listen(event, *_, **__):
        seen.extend([event] * ("backend_compile" in event))

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield seen
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


SLOW = [pytest.param(name, marks=pytest.mark.slow) for name in ("distribution", "sample", "gaze")]


@pytest.mark.parametrize("name", ["density", *SLOW])
def test_another_count_compiles_nothing_and_gives_what_jit_does(name):
    first, second = queries(70)[name], queries(101)[name]
    first()
    with compilations() as seen:
        found = second()
    assert not seen
    with compilations() as seen:
        expected = jax.jit(second)()
    assert seen
    assert_allclose(found, expected, rtol=1e-10)


def test_a_failed_last_trial_spoils_no_gradient():
    rt = np.r_[np.linspace(0.4, 3, 39), np.nan]

    def total(drift, height):
        values = ddm.DDM(drift, ddm.Constant(height)).log_prob(rt, 1)
        return jnp.where(np.isnan(rt), 0, values).sum()

    gradient = jax.grad(total, (0, 1))
    arguments = np.linspace(-1, 1, 40), 1.2
    for pair in zip(gradient(*arguments), jax.jit(gradient)(*arguments), strict=True):
        assert_allclose(*pair, rtol=1e-10)


def test_lengths_are_few_and_never_much_longer():
    counts = np.arange(70_000)
    lengths = np.array([batching.padded_length(count) for count in counts.tolist()])
    assert ((counts <= lengths) & (lengths <= np.where(counts > 4096, 1.5, 2) * counts)).all()
    assert np.unique(lengths[33:65_537]).size == 15
