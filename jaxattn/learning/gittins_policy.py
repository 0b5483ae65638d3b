"""The policy of the highest Gittins index, which a simulation reads from a table."""

from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxattn._numerics.checks import is_concrete
from jaxattn.learning import gittins
from jaxattn.learning.beliefs import Beta, Independent
from jaxattn.learning.policies import Policy, parameter
from jaxattn.learning.problem import Problem, State

_MOST_INDICES = 5 * 10**6
_NEEDS = "the Gittins policy needs an Independent or Beta prior"


class Gittins(Policy):
    """Measure the highest Gittins index. It needs `Independent` or `Beta` beliefs."""

    discount: Array
    is_random: ClassVar[bool] = False

    def __init__(self, discount: ArrayLike = 0.9) -> None:
        self.discount = parameter(gittins.gittins_discount, "discount", discount)

    def scores(self, key: Array, state: State) -> Array:
        belief, noise = state.belief, state.noise_variance
        if isinstance(belief, Beta):
            return gittins.gittins_bernoulli(belief.a, belief.b, self.discount)
        if not isinstance(belief, Independent) or noise is None:
            raise ValueError(_NEEDS)
        return gittins.gittins_normal(belief.mean, belief.variance, noise, self.discount)

    def prepare(self, problem: Problem) -> Policy:
        """Work out every index that the problem can need, once for each distinct prior."""
        prior, noise, budget = problem.prior, problem.noise_variance, problem.budget
        if isinstance(prior, Beta):
            pairs: Any = jnp.stack([prior.a, prior.b], -1)
        elif isinstance(prior, Independent) and noise is not None:
            pairs = jnp.stack([prior.variance, noise], -1)
        else:
            raise ValueError(_NEEDS)
        kinds = np.arange(prior.size)
        if is_concrete(pairs):
            pairs, kinds = np.unique(pairs, axis=0, return_inverse=True)
        needed = len(pairs) * (budget * (budget + 1) // 2 if noise is None else budget)
        if needed > _MOST_INDICES:
            raise ValueError(
                f"the Gittins policy would need {needed:,} indices, and the limit is "
                f"{_MOST_INDICES:,}: lower the budget"
            )
        if noise is None:
            counts, wins = np.tril_indices(budget)
            a, b = (
                pairs[:, i, None] + n.astype(pairs.dtype)
                for i, n in enumerate((wins, counts - wins))
            )
            table = gittins.gittins_bernoulli(a, b, self.discount)
        else:
            table = gittins.gittins_normal_table(budget, self.discount, pairs[:, 0], pairs[:, 1])
        return _GittinsTable(table, jnp.asarray(kinds.ravel()))


class _GittinsTable(Policy):
    table: Array
    kinds: Array
    is_random: ClassVar[bool] = False

    def scores(self, key: Array, state: State) -> Array:
        count = state.measured.count.astype(jnp.int32)
        if not isinstance(state.belief, Beta):
            return state.belief.mean + self.table[self.kinds, count]
        wins = jnp.round(state.measured.mean * state.measured.count).astype(jnp.int32)
        return self.table[self.kinds, count * (count + 1) // 2 + wins]
