"""The free parameters of a hierarchical model, and their priors.

Each has coefficients on the scale of its link: the log for what is positive, and the logit for
the lapse rate. A group's coefficients are normal about the population's.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpyro import distributions
from numpyro.distributions import Distribution, transforms

from jaxattn.fitting.study import Study
from jaxattn.tables.table import InputError, listing

BOUNDARIES = ("constant", "linear", "exponential", "hyperbolic", "weibull")
LINKS = {
    "": transforms.IdentityTransform(),
    "log": transforms.ExpTransform(),
    "logit": transforms.SigmoidTransform(),
}
_RANGES = {"": (-np.inf, np.inf), "log": (0, np.inf), "logit": (0, 1)}
_MOST_COEFFICIENTS = 40


@dataclass(frozen=True)
class Parameter:
    """A free parameter. Arrays have an element for each of its coefficients."""

    name: str
    link: str
    terms: tuple[str, ...]  # those of its formula, if it has one
    matrix: np.ndarray | None  # trials by coefficients
    place: slice  # among all the coefficients
    centre: np.ndarray
    scale: np.ndarray
    varies: np.ndarray
    priors: dict[str, Distribution]  # by variable: the population's, then any spread's

    @property
    def variable(self) -> str:
        """Its name in the posterior. A formula's coefficients stay on the link's scale."""
        return f"{self.link}_{self.name}" if self.terms and self.link else self.name

    @property
    def reported_link(self) -> str:
        """The link between the coefficients and the reported values."""
        return "" if self.terms else self.link


def _typical_values(study: Study, boundary: str) -> dict[str, tuple[str, float, float]]:
    """Return each parameter's link, typical value, and prior s.d. on the link's scale."""
    time = float(np.median(study.trials.rt))
    noise = float(np.median(study.noise_unit))
    reach = abs(study.fixed("start") or 0) + (study.fixed("start_range") or 0) / 2
    height = max(noise * time**0.5, 2 * reach)
    hyperbolic = boundary == "hyperbolic"
    return {
        "height": ("log", height, 1),
        "rate": ("log", 0.2 * height / time, 1),
        "g": ("log", 1 / height if hyperbolic else height, 1),
        "h": ("log", 0.3 / time / (height if hyperbolic else 1), 1),
        "scale": ("log", 3 * time, 1),
        "shape": ("log", 1.5, 0.5),
        "drift": ("", 0, 2 * height / time),
        "non_decision": ("log", 0.3 * time, 1),
        "start": ("", 0, 0.3 * height),
        "noise": ("log", noise, 1),
        "lapse": ("logit", 0.02, 1),
        "drift_sd": ("log", 0.5 * height / time, 1),
        "start_range": ("log", 0.3 * height, 0.5),
        "non_decision_range": ("log", 0.1 * time, 0.5),
    }


def _for_coefficients(matrix: np.ndarray, centre: float, scale: float) -> tuple[np.ndarray, ...]:
    """Share a prior among coefficients, so that a covariate's units and offset do not matter."""
    sizes = np.sqrt((matrix**2).sum(0) / np.maximum((matrix != 0).sum(0), 1))
    sizes, constant = np.where(sizes > 0, sizes, 1), np.ptp(np.abs(matrix), axis=0) == 0
    widening = 1.0
    if constant[0]:
        sizes = np.where(constant, sizes, matrix.std(0))
        widening = np.sqrt(1 + ((matrix.mean(0) / sizes)[~constant] ** 2).sum())
    centres = np.linalg.lstsq(matrix, np.full(len(matrix), centre))[0].round(12) + 0.0
    return centres, scale / sizes * np.where(constant, widening, 1)


def _within_groups(matrix: np.ndarray, members: list[np.ndarray]) -> np.ndarray:
    """Mark the coefficients that some group's own trials tell from those before them."""
    unit = matrix / np.maximum(np.abs(matrix).max(0), 1e-300)
    products = np.array([unit[rows].T @ unit[rows] for rows in members])
    ranks = [np.linalg.matrix_rank(products[:, :n, :n]) for n in range(1, unit.shape[1] + 1)]
    return np.diff(ranks, axis=0, prepend=0).max(1) > 0


def _default_priors(parameter: Parameter) -> dict[str, Distribution]:
    centre, scale, varies = parameter.centre, parameter.scale, parameter.varies
    population = {
        "": lambda: distributions.Normal(centre, scale),
        "log": lambda: distributions.LogNormal(centre, scale),
        "logit": lambda: distributions.Beta(1.5, 50.0),
    }[parameter.reported_link]()
    if not varies.any():
        return {parameter.variable: population}
    return {
        f"population_{parameter.variable}": population,
        f"spread_{parameter.variable}": distributions.HalfNormal(scale[varies] / 2),
    }


def _checked_prior(variable: str, prior: Any, size: int, link: str) -> Distribution:
    if not isinstance(prior, Distribution) or prior.is_discrete:
        raise InputError(f"priors[{variable!r}] must be a continuous NumPyro distribution.")
    if prior.shape() not in ((), (1,), (size,)):
        raise InputError(
            f"priors[{variable!r}] has shape {prior.shape()}, but must be for one value or {size}."
        )
    low, high = _RANGES[link]
    ends = transforms.biject_to(prior.support)(np.repeat([[-700.0], [700.0]], size, axis=1))
    if (ends < low - 1e-6).any() or (ends > high + 1e-6).any():
        raise InputError(
            f"priors[{variable!r}] allows values outside {low:g} to {high:g}. "
            "Truncate it, or choose a distribution on that range."
        )
    return prior


def _with_priors(parameter: Parameter, given: Mapping[str, Any]) -> Parameter:
    priors = _default_priors(parameter)
    needs = ((parameter.centre.size, parameter.reported_link), (parameter.varies.sum(), "log"))
    for variable, (size, link) in zip(priors, needs, strict=False):
        if variable in given:
            priors[variable] = _checked_prior(variable, given[variable], int(size), link)
    return replace(parameter, priors=priors)


def free_parameters(
    study: Study, shared: Collection[str], priors: Mapping[str, Any]
) -> list[Parameter]:
    """List the parameters to sample. `shared` names those, or coefficients, with no spread."""
    (family,) = study.options.families
    typical, found, known, first = _typical_values(study, family.name), [], [], 0
    for name in dict.fromkeys([*family.names, *study.terms]):
        term = study.terms.get(name)
        if term is not None and term.fixed is not None:
            continue
        labels, matrix = ((name,), None) if term is None else (term.labels, term.matrix)
        terms = () if labels == (name,) else tuple(label[len(name) + 1 : -1] for label in labels)
        if first + len(labels) > _MOST_COEFFICIENTS:
            raise InputError(
                f"A Bayesian fit takes up to {_MOST_COEFFICIENTS} coefficients. "
                f"Simplify the formula for {name}."
            )
        link, value, width = typical[name]
        value = float(LINKS[link].inv(value))
        centre, scale = np.array([value], float), np.array([width], float)
        varies = np.array([name not in shared and label not in shared for label in labels])
        if terms and matrix is not None:
            centre, scale = _for_coefficients(matrix, value, width)
            varies &= _within_groups(matrix, study.members)
        varies &= study.sizes.size > 1
        place, first = slice(first, first + len(labels)), first + len(labels)
        parameter = Parameter(name, link, terms, matrix, place, centre, scale, varies, {})
        found.append(_with_priors(parameter, priors))
        known += [name, *labels]

    if not found:
        raise InputError("Every parameter is fixed, so there is nothing to sample.")
    variables = [variable for parameter in found for variable in parameter.priors]
    for option, given, allowed in (("shared", shared, known), ("priors", priors, variables)):
        if unknown := [name for name in given if name not in allowed]:
            choices = listing(dict.fromkeys(allowed), 2 * _MOST_COEFFICIENTS)
            raise InputError(f"{option} names {unknown[0]!r}, which is not one of {choices}.")
    return found


def describe_prior(prior: Distribution) -> str:
    """Return a prior's name and arguments."""

    def shown(value: Any) -> str:
        numbers = [f"{number:.3g}" for number in np.ravel(value)]
        return numbers[0] if len(set(numbers)) == 1 else f"[{', '.join(numbers)}]"

    arguments = [describe_prior(prior.base_dist)] if "Truncated" in type(prior).__name__ else []
    arguments += [f"{name}={shown(getattr(prior, name))}" for name in prior.arg_constraints]
    return f"{type(prior).__name__}({', '.join(arguments)})"
