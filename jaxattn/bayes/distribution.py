"""A model as a NumPyro distribution."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from numpyro.distributions import Distribution, constraints

from jaxattn._numerics.arrays import as_parameter
from jaxattn._numerics.checks import Requirement, enforce, is_concrete, on_host, spoil
from jaxattn.models.catalogue import check_responses

TIME_OUT = -1


class Responses(Distribution):
    """A model's trials, each a pair of a response time and a choice on the last axis.

    Choices count from 0, and -1 is a time-out. The batch shape is that of the model's parameters
    and the deadline. A result that is invalid or inaccurate is NaN, which NUTS counts as a
    divergence.

    Args:
        model: Any `ddm.DDM`, whose parameters may be other sample sites, or `models.Responses`.
        deadline: A trial with no response before it is a time-out, and is drawn as
            (deadline, -1). Give `inf` if a boundary grows, so that some trials never end.
    """

    support = constraints.real_vector
    pytree_data_fields = ("model", "deadline")

    def __init__(self, model: Any, deadline: ArrayLike | None = None) -> None:
        check_responses(model)
        self.model, self.deadline = model, None if deadline is None else as_parameter(deadline)
        if (limit := on_host(self.deadline)) is not None:
            enforce([Requirement("deadline", limit, limit > 0, "positive")])
        shape = model.shape(deadline=0 if self.deadline is None else self.deadline)
        super().__init__(shape, (2,), validate_args=False)

    def sample(self, key: Array, sample_shape: tuple[int, ...] = ()) -> Array:
        """Draw trials."""
        rt, choice = self.model.sample(key, (*sample_shape, *self.batch_shape))
        if self.deadline is not None:
            choice = jnp.where(rt >= self.deadline, TIME_OUT, choice)
            rt = jnp.minimum(rt, self.deadline)
        return jnp.stack([rt, choice.astype(rt.dtype)], axis=-1)

    def log_prob(self, value: ArrayLike) -> Array:
        """Return the log density of each response, and the log probability of each time-out."""
        pairs = on_host(as_parameter(value))
        if pairs.shape[-1:] != (2,):
            raise ValueError(
                f"value must have (time, choice) on a last axis of 2, but has shape {pairs.shape}"
            )
        rt, choice = pairs[..., 0], pairs[..., 1]
        if self.deadline is None:
            if is_concrete(choice) and (choice == TIME_OUT).any():
                raise ValueError("value has time-outs (choice -1), so give Responses a deadline")
            return spoil(self.model.log_prob(rt, choice), choice == TIME_OUT)

        late = (choice == TIME_OUT) | (rt >= on_host(self.deadline))
        where = np.where if is_concrete(late) else jnp.where
        answered = self.model.log_prob(where(late, np.nan, rt), where(late, 0, choice))
        if is_concrete(late) and not late.any():
            return answered
        waiting = jnp.log(jnp.where(late, self.model.survival(self.deadline), 1))
        return jnp.where(late, waiting, answered)
