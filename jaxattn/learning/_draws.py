"""Random draws that are quick inside a simulation, where each call of the generator counts."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxattn._numerics.arrays import longest
from jaxattn._numerics.draws import uniform


def as_key(words: Array) -> Array:
    return jax.random.wrap_key_data(words, impl="threefry2x32")


def stream(words: Array, place: Array) -> Array:
    """Return the two random words at a place in the stream that two words name."""
    return jax.random.key_data(jax.random.fold_in(as_key(words), place))


def normal(word: Array, dtype: np.dtype) -> Array:
    return 2**0.5 * lax.erf_inv(2 * uniform(word, dtype) - 1)


def one_of(marked: Array, word: Array) -> Array:
    """Pick a marked place at random, by giving each a priority scrambled from the word."""
    priority = word + jnp.arange(marked.size, dtype=jnp.uint32) * np.uint32(0x9E3779B9)
    for factor in (0x85EBCA6B, 0xC2B2AE35):
        priority = (priority ^ (priority >> 15)) * np.uint32(factor)
    return lax.argmax(jnp.where(marked, priority | 1, 0), 0, jnp.int32)


@jax.custom_jvp
def _gamma(shape: Array, words: Array) -> Array:
    """Marsaglia and Tsang's rejection method, for shapes from 1 up."""
    level = shape - 1 / 3
    places = jnp.arange(shape.size, dtype=jnp.uint32)

    def attempt(state: tuple[Array, Array]) -> tuple[Array, Array]:
        tries, found = state
        own = stream(words, tries)
        first, second = jax.vmap(stream, (None, 0), 1)(own, places).reshape(2, *shape.shape)
        z = normal(first, shape.dtype)
        step = z * lax.rsqrt(9 * level)
        growth = step * (3 + step * (3 + step))
        bound = z * z / 2 + level * (3 * jnp.log1p(step) - growth)
        accepted = (jnp.log(uniform(second, shape.dtype)) < bound) | ~(level < jnp.inf)
        return tries + 1, jnp.where((found == 0) & accepted, level * (1 + growth), found)

    start = jnp.uint32(0), jnp.zeros_like(shape)
    return lax.while_loop(lambda state: longest(state[1] == 0), attempt, start)[1]


@_gamma.defjvp
def _gamma_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    value = _gamma(*primals)
    return value, lax.random_gamma_grad(primals[0], value) * tangents[0]


@jax.jit
def beta(key: Array, a: Array, b: Array) -> Array:
    """Draw from Beta(a, b), through Gamma(a) = Gamma(a + 1) * U^(1/a) in logs."""
    shapes = jnp.stack([a, b])
    words = jax.random.bits(key, (shapes.size + 2,), jnp.uint32)
    shrinking = jnp.log(uniform(words[2:].reshape(shapes.shape), shapes.dtype)) / shapes
    logs = jnp.log(_gamma(jnp.where(shapes > 0, shapes + 1, jnp.nan), words[:2])) + shrinking
    return jax.nn.sigmoid(logs[0] - logs[1])
