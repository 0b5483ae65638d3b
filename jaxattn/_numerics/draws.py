"""Random numbers addressed by trial and step, so that they do not depend on any chunking.

This is the Threefry-2x32 cipher of `jax.random`, written out. JAX keeps it in a loop on a CPU,
where it would be most of a simulation's time.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import erfinv
from jax.typing import ArrayLike

_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_PARITY = np.uint32(0x1BD11BDA)


def stream(key: Array) -> Array:
    """Turn a key of any kind into the two words that seed the cipher."""
    return jax.random.bits(key, (2,), jnp.uint32)


@jax.jit
def words(seed: Array, first: ArrayLike, second: ArrayLike) -> tuple[Array, Array]:
    """Return two random 32-bit words for each pair of counters."""
    keys = (seed[0], seed[1], seed[0] ^ seed[1] ^ _PARITY)
    x, y = (jnp.asarray(c).astype(jnp.uint32) + k for c, k in ((first, keys[0]), (second, keys[1])))
    for group in range(1, 6):
        for shift in _ROTATIONS[1 - group % 2]:
            x = x + y
            y = x ^ ((y << shift) | (y >> (32 - shift)))
        x, y = x + keys[group % 3], y + keys[(group + 1) % 3] + group
    return x, y


def uniform(word: Array, dtype: np.dtype) -> Array:
    """Return a number strictly between 0 and 1."""
    bits = 32 if dtype == jnp.float64 else 23
    return ((word >> (32 - bits)).astype(dtype) + 0.5) * 2.0**-bits


def fine_uniform(pair: tuple[Array, Array], dtype: np.dtype) -> Array:
    """Like `uniform`, but in float64 so fine that a large sample has no ties."""
    if dtype != jnp.float64:
        return uniform(pair[0], dtype)
    return (pair[0].astype(dtype) + ((pair[1] >> 12).astype(dtype) + 0.5) * 2.0**-20) * 2.0**-32


def normal(word: Array) -> Array:
    """Return a standard normal in float32, out to 5.4."""
    centred = ((word.astype(jnp.int32) >> 7) | 1).astype(jnp.float32) * 2.0**-24
    return erfinv(centred) * 2**0.5


def uniforms(
    seed: Array, first: ArrayLike, second: ArrayLike, dtype: np.dtype
) -> tuple[Array, Array]:
    """Return two uniform numbers for each pair of counters."""
    x, y = words(seed, first, second)
    return uniform(x, dtype), uniform(y, dtype)
