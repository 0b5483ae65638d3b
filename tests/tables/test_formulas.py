"""Formulas drop nothing in silence, are sized before they are built, and carry to new trials."""

import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from comparisons import assert_allclose
from formulaic.materializers import PandasMaterializer

import jaxattn
from jaxattn.tables import formulas, reading
from jaxattn.tables.request import Request
from jaxattn.tables.table import InputError

_random = np.random.default_rng(0)
TRIALS = pd.DataFrame(_random.uniform(1, 3, (60, 4)), columns=["a", "b", "x", "my x"]).assign(
    s=np.repeat(["s1", "s2", "s3"], 20),
    block=np.tile(["practice", "warm-up", "test", "1"], 15),
    n=_random.integers(1, 4, 60),
)


def design(formula, trials=TRIALS, fitted_to=None):
    def table(frame):
        return None if frame is None else reading.read(frame, Request({}, None))

    return formulas.design(table(trials), formula, "--drift", table(fitted_to))


@pytest.mark.parametrize(
    ("formula", "advice"),
    [
        ("0 + a - b", "I(a - b)"),
        ("a - b - 1", "I(a - b)"),
        ("n + a + -b", "I(a - b)"),
        ("0 + s:(a - b)", "I(a - b)"),
        ("log(a) - log(`my x`)", "I(log(a) - log(`my x`))"),
        ("a - `my x`", "I(a - `my x`)"),
        ("a - a:b", "I(a - a*b)"),
        ("a:b - b", "I(a*b - b)"),
        ("x - x", "I(x - x)"),
        ("x - 0.5", "I(x - 0.5)"),
        ("-x", "I(-x)"),
        ("0 - x", "I(-x)"),
        ("1 - x", "I(1 - x)"),
        ("a + (-x)", "I(-x)"),
        ("a:(x - 1)", "I(x - 1)"),
        ("x^2", "I(x**2)"),
        ("x + x**2", "I(x**2)"),
        ("x^0.5", "I(x**0.5)"),
        ("(x + 1)^2", "I((x + 1)**2)"),
        ("log(x)^2", "I(log(x)**2)"),
        ("x*x", "I(x*x)"),
        ("a:x:x", "I(a*x*x)"),
        ("a/(a + b)", "I(a/(a + b))"),
        ("x/2", "I(x/2)"),
        ("2*x", "I(2*x)"),
        ("C(n) + I(n^2)", "I(n**2)"),
    ],
)
def test_arithmetic_that_would_be_dropped_is_refused(formula, advice):
    with pytest.raises(InputError, match=rf"^--drift .*{re.escape(advice)}\.$"):
        design(formula)
    assert len(design(f"0 + {advice}").terms) == 1


@pytest.mark.parametrize(
    ("formula", "terms"),
    [
        ("x - 1", "x"),
        ("-1 + x", "x"),
        ("0 + x - 1", "x"),
        ("x + 0", "x"),
        ("~ x", "Intercept x"),
        ("1", "Intercept"),
        ("a*b - a:b", "Intercept a b"),
        ("a*b - b:a - 1", "a b"),
        ("a*b - a", "Intercept b a:b"),
        ("(a+b)^2", "Intercept a b a:b"),
        ("(a+b+x)**2 - a:x", "Intercept a b x a:b b:x"),
        ("(a+b)*(a+b)", "Intercept a b a:b"),
        ("a*b + a*x", "Intercept a b x a:b a:x"),
        ("0 + a:(0 + b)", "a:b"),
        ("0 + a/b", "a a:b"),
        ("0 + 2:x", "x"),
    ],
)
def test_the_notation_still_works(formula, terms):
    assert design(formula).terms == tuple(terms.split())


def test_every_kind_of_fit_refuses():
    trials = TRIALS.assign(rt=TRIALS.a, choice=TRIALS.n % 2)
    for fit in (jaxattn.fit, jaxattn.bayes.fit):
        with pytest.raises(InputError, match=r"--non-decision.*I\(x\*\*2\)"):
            fit(trials, by="s", non_decision="x^2", boundary="constant")


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("C(f):C(u)", "at least 18,000,000 coefficients"),
        ("0 + f:C(u):text", "at least 36,000,000 coefficients"),
        ("C(f % 100):C(u % 99)", "at least 9,900 coefficients"),
        ("bs(u, df=20):poly(f, 11)", "at least 220 coefficients"),
        ("C(f % 150) + C(u % 149)", "at least 298 coefficients"),
        ("(f + u + text)^40", "too many terms"),
        ("*".join(f"I(f + {i})" for i in range(30)), "too many terms"),
    ],
)
def test_a_huge_matrix_is_refused_before_any_of_it_is_built(monkeypatch, formula, message):
    monkeypatch.setattr(PandasMaterializer, "get_model_matrix", None)
    u = np.arange(6000)
    with pytest.raises(InputError, match=message):
        design(formula, pd.DataFrame({"f": u % 3000, "u": u, "text": [f"t{i}" for i in u]}))


def test_the_limit_itself_is_allowed():
    trials = pd.DataFrame({"f": np.arange(200) % 20, "u": np.arange(200) // 20})
    assert len(design("C(f)*C(u)", trials).terms) == 200
    with pytest.raises(InputError, match="201 coefficients"):
        design("C(f)*C(u) + I(f*u)", trials)


@pytest.mark.parametrize(
    "formula",
    [
        "I(x - np.mean(x))",
        "0 + s:I((`my x` - `my x`.mean())/`my x`.std())",
        "{x/max(x)} + {x/len(x)}",
        "I(scale(x)**2) + poly(a - a.min(), 2) + bs(b/b.max(), df=4)",
        "C(x > np.median(x)) + C(np.digitize(a, np.quantile(a, [0.3, 0.6])))",
        "I(x.rank()) + I(n.rank(pct=True))",
        "I(x - x.groupby(s, observed=True).transform('mean'))",
        "I(np.cumsum(x)) + I(a.shift(1).fillna(0)) + I(np.arange(len(b)))",
        "I(np.searchsorted(np.sort(x), x))",
        "I(np.array([2*v for v in x - a.mean()]))",
        "I(s.cat.codes.add(1)) + C(block, contr.sum)",
        "block*center(x) + C(n, levels=sorted(set(n)))",
    ],
)
def test_fitted_rows_get_their_fitted_values(formula):
    whole = design(formula)
    for rows in ([47, 3, 31], [59], range(60), range(59, -1, -1)):
        again = design(formula, TRIALS.iloc[list(rows)], TRIALS)
        assert again.terms == whole.terms
        assert_allclose(again.matrix, whole.matrix[list(rows)], atol=1e-12)


def test_unseen_values_take_the_fitted_statistics():
    new = pd.DataFrame({"x": [0.0, 9.0], "s": ["s3", "s1"]})
    x, means = TRIALS.x, TRIALS.x.groupby(TRIALS.s).mean()[new.s].to_numpy()
    for formula, expected in {
        "I((x - np.mean(x))/x.std())": (new.x - x.mean()) / x.std(),
        "I(x - x.groupby(s, observed=True).transform('mean'))": new.x - means,
        "I(np.exp(center(x)))": np.exp(new.x - x.mean()),
    }.items():
        assert_allclose(design(f"0 + {formula}", new, TRIALS).matrix[:, 0], expected)


@pytest.mark.parametrize(
    ("formula", "new", "message"),
    [
        ("I(x.rank())", {"x": [TRIALS.x[5], 2.0]}, "depends on other rows.*new trial 2"),
        ("I(np.cumsum(n))", {"n": [1, 2]}, "depends on other rows.*new trial 1"),
        ("s", {"s": ["s1", "s9"]}, "s9"),
    ],
)
def test_what_the_fitted_trials_do_not_settle_is_refused(formula, new, message):
    with pytest.raises(InputError, match=message):
        design(formula, pd.DataFrame(new), TRIALS)


def test_a_fit_saved_by_the_first_release_predicts_its_own_rows_alike():
    # Its formulas are "I(x - np.mean(x))" and "0 + left - right", which fitted `left` alone.
    fits = jaxattn.load(Path(__file__).parents[1] / "stored/fit-1-formulas", trust_formulas=True)
    fitted = fits.predict().iloc[[0, 1, 7]]
    again = fits.predict(trials=fitted[["x", "left", "right"]])
    for column in ("upper_probability", "mean_rt"):
        assert_allclose(again[column], fitted[column], rtol=1e-10)
