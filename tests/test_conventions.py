"""Other tools' parameters, against those tools or their definitions."""

import jax
import numpy as np
import pyddm
import pytest
from comparisons import assert_allclose

from jaxattn import ddm

pytestmark = pytest.mark.usefixtures("_quick_compiling")
# A separation of 3, a start uniform on 1.5 to 2.1 above the lower boundary, a delay of 0.2 to 0.4.
SAME = {
    "hddm": {"v": 1, "a": 3, "z": 0.6, "t": 0.3, "sv": 0.5, "sz": 0.2, "st": 0.2},
    "HSSM": {"v": 1, "a": 1.5, "z": 0.6, "t": 0.3, "sv": 0.5, "sz": 0.3, "st": 0.1},
    "fast-dm": {"v": 1, "a": 3, "zr": 0.6, "t0": 0.3, "sv": 0.5, "szr": 0.2, "st0": 0.2},
    "rtdists": {"v": 1, "a": 3, "z": 1.8, "t0": 0.2, "sv": 0.5, "sz": 0.6, "st0": 0.2, "s": 1},
}


def full_model(unit=1.0):
    spreads = {"drift_sd": 0.5 * unit, "start_range": 0.6 * unit, "non_decision_range": 0.2}
    return ddm.DDM(unit, ddm.Constant(1.5 * unit), unit, 0.3 * unit, 0.3, **spreads)


@pytest.mark.parametrize("tool", SAME)
def test_both_directions(tool):
    assert ddm.to_parameters(full_model(), tool) == pytest.approx(SAME[tool])
    back = ddm.from_parameters(tool, **SAME[tool])
    assert_allclose(jax.tree.leaves(back), jax.tree.leaves(full_model()))
    rescaled = ddm.from_parameters(tool, **ddm.to_parameters(full_model(0.1), tool))
    assert_allclose(rescaled.log_prob(0.9, 0), back.log_prob(0.9, 0))
    assert ddm.from_parameters(tool, v=1, a=2).start == 0


def test_pyddm_solves_the_same_model():
    model = ddm.DDM(0.7, ddm.Linear(1.2, 0.2), 0.9, 0.3, 0.25, 0.05, 4.0)
    parameters = ddm.to_parameters(model, "pyddm")
    peer = pyddm.gddm(**parameters, dx=0.002, dt=0.002)
    t, density = peer.t_domain()[200:1200:100], peer.solve().pdf("correct")[200:1200:100]
    assert_allclose(np.exp(model.log_prob(t, 1)), density, rtol=0.02)
    back = ddm.from_parameters("pyddm", **parameters | {"bound": model.boundary})
    assert_allclose(jax.tree.leaves(back), jax.tree.leaves(model))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ddm.to_parameters(ddm.DDM(1, ddm.Linear(1, 1)), "hddm"), "constant boundary"),
        (lambda: ddm.to_parameters(full_model(), "pyddm"), "no parameter for drift_sd"),
        (lambda: ddm.to_parameters(full_model(), "dmat"), "tool must be one of"),
        (lambda: ddm.from_parameters("hddm", v=1, a=1, t0=0.3), "t0 is not one of"),
        (lambda: ddm.from_parameters("hddm", v=1), "a must be given"),
    ],
)
def test_what_cannot_be_converted(call, message):
    with pytest.raises(ValueError, match=message):
        call()
