"""Bad arguments raise an error that names them, or give NaN under a trace."""

import subprocess
import sys

import jax
import numpy as np
import pytest

from jaxattn import ddm


def model(**changes):
    return ddm.DDM(**{"drift": 1.0, "boundary": ddm.Constant(1.0), **changes})


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ddm.Constant(0), "height must be positive"),
        (lambda: ddm.Linear(1, np.nan), "rate must be finite"),
        (lambda: ddm.Exponential([1, -1], 0), r"g must be positive.*index \[1\]"),
        (lambda: ddm.Hyperbolic(0, 0), "g must be positive, or 0 with a positive h"),
        (lambda: ddm.Weibull(1, 1, -2), "shape must be positive"),
        (lambda: model(drift=np.nan), "drift must be finite"),
        (lambda: model(noise=0), "noise must be positive"),
        (lambda: model(start=-1), "start must be inside the boundary"),
        (lambda: model(start=2, boundary=lambda t: 1 + t), "start must be inside the boundary"),
        (lambda: model(non_decision=-0.1), "non_decision must be"),
        (lambda: model(lapse=2), "lapse must be from 0 to 1"),
        (lambda: model(resolution=99), "resolution must be"),
        (lambda: model(boundary=1.0), "boundary must be a function"),
        (lambda: model(boundary=lambda t: t), "boundary must be positive at time 0"),
        (lambda: model(boundary=lambda t: t + np.ones(2)), "one height for one time"),
        (lambda: model().log_prob([1, 2], [1, -1]), "choice must be 1 .* or 0"),
        (lambda: model().cdf(1, 2), "choice must be 1 .* or 0"),
        (lambda: model(drift=np.ones(3)).log_prob([1, 2], 1), r"drift \(3,\), rt \(2,\)"),
        (lambda: model(drift=np.ones(3)).sample(jax.random.key(0), ()), "shape must end in"),
        (lambda: model().quantile(50), "p must be from 0 to 1"),
        (lambda: model().moment(0), "order must be"),
    ],
)
def test_concrete_faults_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_traced_faults_spoil_only_their_element():
    def density(start, noise, choice):
        return model(start=start, noise=noise).log_prob(0.5, choice)

    found = jax.vmap(density)(
        np.array([0, 1.5, 0, 0]), np.array([1, 1, -1, 1.0]), np.array([1, 1, 1, -1])
    )
    assert np.isnan(found).tolist() == [False, True, True, True]


def test_importing_the_models_is_light_and_leaves_precision_alone():
    program = (
        "import sys, jax, jaxattn.attention, jaxattn.ddm\n"
        "print(jax.config.jax_enable_x64, {'pandas', 'matplotlib'} & set(sys.modules))"
    )
    printed = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, check=True
    )
    assert printed.stdout.strip() == "False set()"
