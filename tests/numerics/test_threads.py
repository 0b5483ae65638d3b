import jax
import numpy as np
import pytest
from comparisons import assert_allclose

from jaxattn import attention
from jaxattn._numerics import devices, threads


@pytest.fixture(autouse=True)
def _three_cores(monkeypatch):
    monkeypatch.setattr(devices, "cores", lambda: 3)


def test_each_row_is_answered_once_though_the_parts_overlap():
    shapes = []

    def compiled(matrix, shared, column):
        shapes.append(matrix.shape)
        return {"sum": matrix.sum(-1) + shared + column, "sign": matrix[..., 0] + 0 * column > 0}

    random = np.random.default_rng(0)
    arrays = [random.normal(size=shape) for shape in [(100, 1, 4), (1, 5), (5,)]]
    found = threads.on_every_core(compiled, arrays, (1, 0, 0), 2)
    assert shapes == [(34, 1, 4)] * 3
    assert_allclose(found["sum"], arrays[0].sum(-1) + arrays[1] + arrays[2], rtol=1e-15)
    assert np.array_equal(found["sign"], compiled(*arrays)["sign"])


def test_a_large_eager_batch_of_priors_gets_what_one_compiled_call_gives():
    root = np.random.default_rng(1).normal(size=(4001, 3, 5))
    given = root @ root.swapaxes(1, 2), np.array([1, -2, 0.5]), np.linspace(0.1, 9, 4001)
    found, expected = attention.solve(*given), jax.jit(attention.solve)(*given)
    assert found.attention.dtype == np.float64
    assert_allclose(found.attention, expected.attention, atol=1e-7)
    given[2][3000] = -1
    with pytest.raises(ValueError, match=r"index \[3000\]"):
        attention.solve(*given)
