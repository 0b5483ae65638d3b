"""Beliefs and the knowledge gradient."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from comparisons import assert_allclose, assert_array_equal
from oracles import learning_oracles as oracles
from oracles.learning_oracles import REFERENCE
from scipy import stats

from jaxattn import learning
from jaxattn.learning import Beta, Correlated, Independent, Running
from jaxattn.learning import log_knowledge_gradient as log_kg


def expected(case):
    return [-np.inf if value is None else value for value in case["log_kg"]]


def smooth(size, length=0.2):
    place = np.linspace(0, 1, size)
    return np.exp(-((place[:, None] - place) ** 2) / (2 * length**2))


def awkward(seed, size=6):
    """Small whole numbers, so that slopes tie, alternatives repeat and the rank is low."""
    random = np.random.default_rng(seed)
    root = random.integers(-2, 3, (size, random.integers(1, size + 1))) / 2
    mean = random.integers(-2, 3, size) / 4 if seed % 2 else random.normal(size=size) / 2
    copies = random.integers(size, size=size) if seed % 3 == 0 else np.arange(size)
    return mean[copies], (root @ root.T)[np.ix_(copies, copies)], random.choice([0, 0.5, 2], size)


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 1e-13), (np.float32, 1e-6)])
def test_normal_improvement_and_its_slope(dtype, tolerance):
    z, logs, slopes = np.array(
        [list(row.values()) for row in REFERENCE["log_normal_improvement"]["values"]]
    ).T
    found = jax.vmap(jax.value_and_grad(learning.log_normal_improvement))(z.astype(dtype))
    assert_allclose(found, [logs, slopes], rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 1e-12), (np.float32, 3e-6)])
def test_independent_reference(dtype, tolerance):
    for case in REFERENCE["knowledge_gradient_independent"]["cases"]:
        mean, variance, noise = (dtype(case[key]) for key in ("mean", "variance", "noise_variance"))
        found = log_kg(Independent(mean, variance), noise)
        assert found.dtype == dtype
        assert_allclose(found, expected(case), rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize(
    ("dtype", "tolerance"),
    [(np.float64, 1e-12), pytest.param(np.float32, 3e-6, marks=pytest.mark.slow)],
)
def test_correlated_reference(dtype, tolerance):
    cases = REFERENCE["knowledge_gradient_correlated"]["cases"] + [
        case | {"covariance": np.diag(case["variance"])}
        for case in REFERENCE["knowledge_gradient_independent"]["cases"]
        if len(case["mean"]) > 2
    ]
    for case in cases:
        mean, matrix, noise = (dtype(case[key]) for key in ("mean", "covariance", "noise_variance"))
        found = log_kg(Correlated(mean, matrix), noise)
        assert found.dtype == dtype
        assert_allclose(found, expected(case), rtol=tolerance, atol=tolerance)


def test_ties_duplicates_and_singular_covariances_against_quadrature():
    cases = [awkward(seed) for seed in range(90)]
    means, covariances, noises = map(np.array, zip(*cases, strict=True))
    found = learning.knowledge_gradient(Correlated(means, covariances), noises)
    assert_allclose(found, [oracles.knowledge_gradient(*case) for case in cases], atol=1e-13)


@pytest.mark.parametrize("size", [45, pytest.param(170, marks=pytest.mark.slow)])
def test_long_envelopes_and_many_blocks(size):
    place, noise = np.linspace(0, 1, size), np.full(size, 0.3)
    bumpy = np.random.default_rng(0).normal(size=size)
    for mean in (-((place - 0.4) ** 2), 0 * place, np.sin(9 * place), bumpy):
        found = learning.knowledge_gradient(Correlated(mean, smooth(size)), noise)
        some = [0, size // 2, size // 2 + 1, size - 1]
        wanted = oracles.knowledge_gradient(mean, smooth(size), noise, some)
        assert_allclose(found[np.array(some)], wanted, rtol=1e-11)


@pytest.mark.slow
def test_derivatives_against_differences_of_quadrature():
    random = np.random.default_rng(1)
    point = random.normal(size=4), random.normal(size=(4, 4)), random.uniform(0.5, 1, 4)
    direction = tuple(random.normal(size=part.shape) for part in point)

    def ours(mean, root, noise):
        return log_kg(Correlated(mean, root @ root.T), noise).sum()

    def theirs(step):
        mean, root, noise = (x + step * d for x, d in zip(point, direction, strict=True))
        return np.log(oracles.knowledge_gradient(mean, root @ root.T, noise)).sum()

    def along(step):
        return ours(*(x + step * d for x, d in zip(point, direction, strict=True)))

    first, second = jax.jit(lambda: jax.jvp(jax.grad(along), (0.0,), (1.0,)))()
    assert_allclose(first, (theirs(1e-5) - theirs(-1e-5)) / 2e-5, rtol=1e-7)
    assert_allclose(second, (theirs(1e-4) - 2 * theirs(0) + theirs(-1e-4)) / 1e-8, rtol=1e-4)


@pytest.mark.parametrize("kind", [Independent, lambda m, v: Correlated(m, jnp.diag(v))])
def test_a_known_alternative_is_worth_nothing_and_has_finite_derivatives(kind):
    def values(mean, variance, noise):
        found = learning.knowledge_gradient(kind(mean, variance), noise)
        return found.sum(), found

    run = jax.jit(jax.grad(values, (0, 1, 2), has_aux=True))
    assert_allclose(run(np.zeros(2), np.ones(2), 1.0)[1], 0.282095, atol=1e-6)
    for variance in (0, 1e-320, 1e-200, 1e-100):
        for gap, noise in ((0, 1.0), (1, 1.0), (1, 0.0)):
            slopes, found = run(np.array([0.0, gap]), np.array([variance, 1.0]), noise)
            assert found[0] <= variance
            assert found[1] > 0.02
            assert all(np.isfinite(slope).all() for slope in slopes)


def test_one_alternative_is_worth_nothing():
    assert log_kg(Correlated([1], [[2]]), 1) == log_kg(Independent([1], 2), 1) == -np.inf


def test_beta_against_the_beta_binomial():
    a, b = np.array([1.0, 3, 2, 40]), np.array([1.0, 2, 2, 60])
    for repeats in (1, 7):
        wins, wanted = np.arange(repeats + 1), []
        for x in range(4):
            best = np.maximum(
                (a[x] + wins) / (a[x] + b[x] + repeats), np.delete(a / (a + b), x).max()
            )
            wanted.append(stats.betabinom.pmf(wins, repeats, a[x], b[x]) @ best - 0.6)
        assert_allclose(
            learning.knowledge_gradient(Beta(a, b), repeats=repeats), wanted, atol=1e-14
        )
    assert_array_equal(np.isfinite(log_kg(Beta(a, b))), [True, False, False, False])


@pytest.mark.parametrize(
    ("remaining", "discount", "weight"),
    [(0, 1, 0), (7, 1, 7), (2, 0.5, 0.75), (np.inf, 0.9, 9), (1000, 1 - 1e-12, 1000)],
)
def test_online(remaining, discount, weight):
    found = learning.online_knowledge_gradient(
        Independent([2, 2], 1), 1, remaining=remaining, discount=discount
    )
    assert_allclose(found, 2 + weight / np.sqrt(4 * np.pi), rtol=1e-9)


def test_a_bad_element_under_a_trace_spoils_no_other():
    good, mean = smooth(3), np.arange(3.0)
    matrices = np.array([good, good - 2 * np.eye(3), 1.9 * np.eye(3) - 0.9, np.triu(good), good])
    found = jax.jit(jax.vmap(lambda c, noise: log_kg(Correlated(mean, c), noise)))(
        matrices, np.array([1, 1, 1, 1, -1.0])
    )
    assert_array_equal(np.isnan(found).all(1), [False, True, True, True, True])
    assert_allclose(np.exp(found[0]), oracles.knowledge_gradient(mean, good, np.ones(3)))
    later = jax.jit(jax.vmap(lambda x, v: Independent([0, 0], v).update(x, 1, 1).mean))(
        np.array([1, 2, -1, 0]), np.array([1, 1, 1, -1.0])
    )
    assert_array_equal(later, [[0, 0.5], *[[np.nan] * 2] * 3], nan_expected=True)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Independent([0, 0], [1, -1]), r"variance must be .* -1.0 at index \[1\]"),
        (lambda: Independent([0, np.nan], 1), "mean must be finite"),
        (lambda: Independent([0, 0], [1, 1, 1]), r"mean \(2,\), variance \(3,\)"),
        (lambda: Independent(0, 1), "axis of alternatives"),
        (lambda: Correlated([0, 0], [[1, 0], [0, -1]]), "variance on the diagonal of covariance"),
        (lambda: Correlated([0, 0], [[1, 0.5], [0, 1]]), "covariance must be symmetric"),
        (lambda: Correlated(0, 1.9 * np.eye(3) - 0.9), "covariance must be positive semi"),
        (lambda: Correlated([0, 0, 0], np.eye(2)), "mean has shape"),
        (lambda: Correlated(0, np.broadcast_to(0.0, (10_001, 10_001))), "limit is 10,000"),
        (lambda: Beta([1, 0], 1), "a must be positive"),
        (lambda: Beta([1, 1], 1).update(0, 2), "value must be from 0 to 1"),
        (lambda: Beta([1, 1], 1).update(0, 1, 1.0), "takes no noise_variance"),
        (lambda: Independent([0, 0], 1).update(0, 1), "needs noise_variance"),
        (lambda: Independent([0, 0], 1).update(2, 1, 1), "alternative .* from 0 to 1, but is 2"),
        (lambda: Correlated(0, np.eye(2)).update(-1, 1, 1), "alternative must be"),
        (lambda: Running.empty(2).update(0.5, 1), "alternative must be"),
        (lambda: Running.empty(2).update("left", 1), "alternative must be"),
        (lambda: log_kg(Independent([0, 0], 1), -1), "noise_variance must be"),
        (lambda: log_kg(Independent([0, 0], 1), [1, 1, 1]), "noise_variance must be a number"),
        (lambda: log_kg(Running.empty(2)), "belief must be"),
        (
            lambda: learning.online_knowledge_gradient(Beta([1, 1], 1), remaining=np.inf),
            "finite when discount is 1",
        ),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_updates_against_conditioning_on_everything_at_once():
    random = np.random.default_rng(2)
    mean, variance = random.normal(size=6), random.uniform(1, 2, 6)
    where, values = random.integers(5, size=30), random.normal(size=30)
    matrices = np.array([np.diag(variance), awkward(3)[1], smooth(6)])
    found = Correlated(mean, matrices).update_all(where, values, 0.7)
    for k, matrix in enumerate(matrices):
        wanted = oracles.posterior(mean, matrix, where, values, 0.7)
        assert_allclose(found.mean[k], wanted[0], atol=1e-12)
        assert_allclose(found.covariance[k], wanted[1], atol=1e-12)
    apart = Independent(mean, variance).update_all(where, values, 0.7)
    assert_allclose([apart.mean, apart.variance], [found.mean[0], found.variance[0]], atol=1e-12)

    running = Running.empty(6).update_all(where, values + 1e6)
    assert_allclose(
        running.mean[:5] - 1e6, [values[where == x].mean() for x in range(5)], atol=1e-8
    )
    assert_allclose(running.variance[:5], [stats.sem(values[where == x]) ** 2 for x in range(5)])
    assert running.variance[5] == np.inf
    counted = Beta([1, 1], 1).update_all([1, 1, 1], [True, False, True])
    assert_array_equal([counted.a, counted.b], [[1, 3], [1, 2]])


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 1e-6), (np.float32, 2e-2)])
@pytest.mark.slow
def test_thousands_of_sharp_measurements_leave_a_covariance(dtype, tolerance):
    random = np.random.default_rng(3)
    root, where = random.integers(-3, 4, (4, 20)).astype(float), random.integers(20, size=5000)
    prior = Correlated(np.zeros(20, dtype), (root.T @ root).astype(dtype))
    found, _ = jax.lax.scan(lambda belief, x: (belief.update(x, 0.0, 1e-4), None), prior, where)
    # The exact answer, from the precision of the four underlying factors.
    wanted = root.T @ np.linalg.solve(np.eye(4) + root[:, where] @ root[:, where].T / 1e-4, root)
    assert_allclose(found.covariance, wanted, atol=tolerance * wanted.max())
    spectrum = np.linalg.eigvalsh(np.float64(found.covariance))
    assert spectrum[0] > -20 * np.finfo(dtype).eps * spectrum[-1]


@pytest.mark.slow
def test_a_singular_float32_covariance_may_meet_float64_arguments():
    root = np.random.default_rng(4).normal(size=(6, 2))
    mean, noise, matrix = np.arange(6) / 9, np.ones(6), root @ root.T
    belief = Correlated(mean, np.float32(matrix))
    found = learning.knowledge_gradient(belief, noise)
    assert_allclose(found, oracles.knowledge_gradient(mean, matrix, noise), atol=1e-6)
    later = oracles.posterior(mean, matrix, [1], [2.0], 1.0)
    assert_allclose(belief.update(1, 2.0, noise).covariance, later[1], atol=1e-6)


def test_what_a_noiseless_measurement_settles_stays_settled():
    slopes = np.array([0.3, -0.7, 1.1])
    once = Correlated(0, np.outer(slopes, slopes)).update(0, 0.6, 0)
    assert_array_equal(once.covariance, 0)
    assert_allclose(once.update(1, -1.4, 0).mean, 2 * slopes)


def test_an_update_has_derivatives_where_the_rank_would_rise():
    def later(step):
        belief = Correlated(0, np.ones((2, 2)) + step * np.eye(2)).update(0, 1.0, 1.0)
        return belief.mean[1] + belief.covariance[1, 1]

    # 1/(2 + step) + 1 + step - 1/(2 + step)
    assert_allclose(jax.jit(jax.value_and_grad(later))(0.0), [1, 1])


def test_a_changed_covariance_is_not_updated_through_its_old_root():
    old = Correlated(0, np.eye(3)).update(0, 0.0, 1.0)
    matrix = np.array(old.covariance) + 0.2 * (1 - np.eye(3))
    found = old.holding(old.mean, matrix, old.root).update(1, 1.0, 1.0)
    assert_allclose(found.mean, matrix[1] / 2)
    assert np.isnan(
        old.holding(old.mean, 1.9 * np.eye(3) - 0.9, old.root).update(1, 1, 1).mean
    ).all()


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.slow
def test_beta_draws_have_the_right_distribution(dtype):
    a, b = dtype([0.3, 1, 40, 3000]), dtype([0.8, 1, 2.5, 7000])
    draws = Beta(a, b).sample(jax.random.key(0), (50_000,))
    assert stats.kstest(stats.beta.cdf(draws, a, b), "uniform").pvalue.min() > 1e-3


def test_entropies_and_draws():
    matrix = smooth(3, 0.5)
    assert_allclose(
        Correlated(0, matrix).entropy(), stats.multivariate_normal(cov=matrix).entropy()
    )
    assert Correlated(0, np.ones((3, 3))).entropy() == -np.inf
    assert_allclose(Independent([0, 0], [1, 4]).entropy(), stats.norm(0, [1, 2]).entropy().sum())
    a, b = [0.5, 3, 31, 2000], [0.7, 29, 2, 5000]
    assert_allclose(Beta(a, b).entropy(), stats.beta(a, b).entropy().sum(), rtol=1e-11)
    draws = Correlated([1, 2, 3], matrix).sample(jax.random.key(0), (40_000,))
    assert_allclose(np.cov(draws.T), matrix, atol=0.03)
    assert_allclose(np.mean(draws, 0), [1, 2, 3], atol=0.02)
