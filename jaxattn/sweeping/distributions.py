"""Common distributions for a random design. Any function of a key serves as well."""

import math
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array


@dataclass(frozen=True)
class Uniform:
    """Uniform from `low` to `high`."""

    low: float
    high: float

    def __post_init__(self) -> None:
        if not 0 < self.high - self.low < math.inf:
            raise ValueError(f"low must be below high, and both finite, but this is {self}")

    def __call__(self, key: Array) -> Array:
        """Draw one value."""
        return jax.random.uniform(key, minval=self.low, maxval=self.high)


@dataclass(frozen=True)
class LogUniform:
    """From `low` to `high`, with a uniform logarithm."""

    low: float
    high: float

    def __post_init__(self) -> None:
        if not 0 < self.low < self.high < math.inf:
            raise ValueError(f"low must be positive and below a finite high, but this is {self}")

    def __call__(self, key: Array) -> Array:
        """Draw one value."""
        logarithm = Uniform(math.log(self.low), math.log(self.high))(key)
        return jnp.clip(jnp.exp(logarithm), self.low, self.high)


@dataclass(frozen=True)
class Normal:
    """Normal, with this mean and standard deviation."""

    mean: float
    sd: float

    def __post_init__(self) -> None:
        if not (math.isfinite(self.mean) and 0 < self.sd < math.inf):
            raise ValueError(f"mean must be finite, and sd positive and finite, but this is {self}")

    def __call__(self, key: Array) -> Array:
        """Draw one value."""
        return self.mean + self.sd * jax.random.normal(key)
