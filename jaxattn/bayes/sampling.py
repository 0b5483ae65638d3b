"""NumPyro's NUTS in the guide's coordinates, with a chain on each core.

The chains pool their warm-up: they share one guide and one step size, both fixed from then on.
"""

import functools
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpyro.infer import hmc_util

from jaxattn._numerics.devices import cores
from jaxattn.bayes import guides
from jaxattn.bayes.hierarchy import Guide, Hierarchy, Point
from jaxattn.bayes.likelihood import Blocks, Likelihood
from jaxattn.fitting.compiling import compiler_options

MOST_DEPTH = 9
_UNKNOWN = 1e30  # a potential so high that any valid position replaces it
_ROUND = 5  # draws of each chain between changes of the step size
_WINDOW_ENDS = (0.075, 0.375, 0.775)  # shares of the warm-up: to settle, to refit and to bend


class _State(NamedTuple):
    position: Any
    potential: Any
    gradient: Any


class Draws(NamedTuple):
    """Points and the sampler's statistics, by chain and draw."""

    points: Point
    statistics: dict[str, Any]


def in_threads(function: Callable[..., Any], items: Iterable[Any]) -> list[Any]:
    """Map a function in float64 on all cores. An interruption drops what has not begun."""

    def run(item: Any) -> Any:
        with jax.enable_x64(True):
            return function(item)

    with ThreadPoolExecutor(cores()) as pool:
        return list(pool.map(run, items))


def compiled(function: Callable[..., Any], *examples: Any) -> Callable[..., Any]:
    """Compile a function for arguments like these, and have it return NumPy arrays."""
    program = jax.jit(function).lower(*examples).compile(compiler_options())
    return lambda *arguments: jax.tree.map(np.asarray, program(*arguments))


def joined(parts: Iterable[Any], join: Callable[..., Any] = np.concatenate, axis: int = 1) -> Any:
    """Join trees of arrays, by default along the draws."""
    return jax.tree.map(lambda *leaves: join(leaves, axis=axis), *parts)


def _transition(
    hierarchy: Hierarchy,
    likelihood: Likelihood,
    blocks: Blocks,
    guide: Guide,
    state: _State,
    momentum: Array,
    seed: Array,
    step_size: Array,
    depth: Array,
) -> tuple[_State, Draws]:
    def log_likelihood(rows: Array) -> Array:
        fixed = lax.stop_gradient(rows)
        value, gradient = likelihood.totals(fixed, blocks)
        return value.sum() + (gradient * (rows - fixed)).sum()

    def potential(position: Array) -> Array:
        return hierarchy.potential(position, guide, log_likelihood)[0]

    kinetic = hmc_util.euclidean_kinetic_energy
    tree = hmc_util.build_tree(
        hmc_util.velocity_verlet(potential, kinetic)[1],
        kinetic,
        hmc_util.IntegratorState(state.position, momentum, state.potential, state.gradient),
        jnp.ones(hierarchy.size),
        step_size,
        jax.random.key(seed),
        max_tree_depth=(depth, MOST_DEPTH),
    )
    statistics = {
        "diverging": tree.diverging,
        "acceptance_rate": tree.sum_accept_probs / tree.num_proposals,
        "energy": tree.z_proposal_energy,
        "lp": -tree.z_proposal_pe,
        "n_steps": tree.num_proposals,
        "tree_depth": tree.depth,
        "step_size": step_size,
    }
    state = _State(tree.z_proposal, tree.z_proposal_pe, tree.z_proposal_grad)
    return state, Draws(hierarchy.point(state.position, guide), statistics)


class Chains:
    """Markov chains, which start twice as far apart as the approximate posterior is wide."""

    def __init__(self, hierarchy: Hierarchy, likelihood: Likelihood, count: int, seed: int) -> None:
        self._hierarchy, self._randoms = hierarchy, np.random.default_rng(seed).spawn(count)
        self._guide, zeros = guides.blank(hierarchy), np.zeros(hierarchy.size)
        self.step_size = hierarchy.size**-0.25
        blocks, study = likelihood.blocks, likelihood.study

        def prepare_guide() -> None:
            totals = compiled(likelihood.totals, self._guide.slope, blocks)
            self.totals = lambda rows: totals(rows, blocks)
            at_centre = compiled(functools.partial(guides.marginal, hierarchy), self._guide)
            self._guide = guides.laplace(study, hierarchy, self.totals, at_centre)

        def prepare_transition() -> None:
            examples = (blocks, self._guide, _State(zeros, 0.0, zeros), zeros, 0, 0.0, 0)
            transition = compiled(functools.partial(_transition, hierarchy, likelihood), *examples)
            self._transition = functools.partial(transition, blocks)

        likelihood.totals.trace(self._guide.slope, blocks)
        in_threads(lambda prepare: prepare(), (prepare_guide, prepare_transition))
        self._states = [self._at(2 * random.normal(size=zeros.size)) for random in self._randoms]

    def _at(self, position: np.ndarray) -> _State:
        """Evaluate a position by a step of size 0, and draw it in if it is far out or invalid."""
        zeros = np.zeros_like(position)

        def evaluate(position: np.ndarray) -> _State:
            return self._transition(
                self._guide, _State(position, _UNKNOWN, zeros), zeros, 0, 0.0, 1
            )[0]

        highest = min(evaluate(zeros).potential + 4 * position.size + 20, _UNKNOWN / 2)
        for shrinking in 0.7 ** np.arange(30):
            if (state := evaluate(shrinking * position)).potential < highest:
                return state
        raise ValueError(
            "No starting point has a finite density. Check that the priors allow values that "
            "could give these trials, or allow for lapses."
        )

    def _advance(self, count: int, chain: int) -> tuple[_State, Draws]:
        random, draws = self._randoms[chain], []
        for _ in range(count):
            momentum, seed = random.normal(size=self._hierarchy.size), int(random.integers(2**62))
            self._states[chain], draw = self._transition(
                self._guide, self._states[chain], momentum, seed, self.step_size, MOST_DEPTH
            )
            draws.append((self._states[chain], draw))
        return joined(draws, np.stack, 0)

    def _advance_all(self, count: int) -> tuple[_State, Draws]:
        chains = in_threads(functools.partial(self._advance, count), range(len(self._states)))
        return joined(chains, np.stack, 0)

    def draw(self, count: int) -> Draws:
        """Take this many more draws from each chain."""
        return self._advance_all(count)[1]

    def _bend(self, states: _State) -> None:
        positions, gradients = np.concatenate(states.position), np.concatenate(states.gradient)
        self._guide = guides.bent(self._guide, positions, gradients)
        shift, left, right = self._guide.bend
        moves = states.position[:, -1] - shift
        self._states = [self._at(move / np.where(move < 0, left, right)) for move in moves]

    def _refit(self, points: Point) -> None:
        top, rows = (np.concatenate(each) for each in (points.top, points.rows))
        gradients = np.array(in_threads(lambda draw: self.totals(draw)[1], rows))
        self._guide = guide = guides.refitted(self._guide, self._hierarchy, top, rows, gradients)
        for chain, state in enumerate(self._states):
            standard = np.linalg.solve(guide.root, points.top[chain, -1] - guide.centre)
            self._states[chain] = self._at(np.r_[standard, state.position[standard.size :]])

    def warm_up(self, count: int, acceptance: float, progress: Callable[[int, int], None]) -> None:
        """Tune the guide and the step size."""
        rounds, window = -(-count // _ROUND), []
        ends = [round(share * rounds) for share in _WINDOW_ENDS]
        for finished in range(1, rounds + 1):
            states, draws = self._advance_all(_ROUND)
            window.append((states, draws.points))
            # The rate of rejection grows as the square of the step size.
            rejection = max(1 - draws.statistics["acceptance_rate"].mean(), 1e-3)
            change = np.clip((1 - acceptance - rejection) / (1 - acceptance), -2, 1)
            self.step_size *= float(np.exp(change / (1 + len(window))))
            if finished == ends[1]:
                self._refit(joined(window)[1])
            elif finished == ends[2]:
                self._bend(joined(window)[0])
            window = [] if finished in ends else window
            progress(min(finished * _ROUND, count), count)
