"""A failed element can be masked out of a derivative, and spoils it otherwise."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from comparisons import assert_allclose

from jaxattn._numerics.checks import shield, spoil

FIRST = [jax.jacrev, jax.jacfwd]


def root_of_product(shared, own):
    failed = ~(own > 0)
    safe_shared, safe_own = shield((shared, own), failed)
    return spoil(jnp.sqrt(safe_shared * safe_own), failed, (shared, own))


@pytest.mark.parametrize("function", [root_of_product, jax.vmap(root_of_product, (None, 0))])
@pytest.mark.parametrize("inner", FIRST)
@pytest.mark.parametrize("outer", [lambda function: function, *FIRST])
def test_a_failure_spoils_derivatives_of_either_order_unless_masked(function, inner, outer):
    def total(x, masked):
        values = function(x[0], x[1:])
        return (jnp.where(masked & jnp.isnan(values), 0, values) ** 3).sum()

    x = jnp.array([2.0, 3.0, -1.0, jnp.nan])
    derivative = jax.jit(outer(inner(total)))
    assert_allclose(derivative(x, True), outer(inner(lambda x: (x[0] * x[1]) ** 1.5))(x))
    unmasked = outer(inner(lambda x: function(x[0], x[1:]).sum()))(x)
    diagonal = unmasked if unmasked.ndim == 1 else jnp.diag(unmasked)
    assert np.isnan(diagonal[np.array([0, 2, 3])]).all()
