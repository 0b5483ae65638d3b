"""A hierarchical model's coefficients, on the scales where groups are normal, and their priors."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from jaxtyping import Bool, Float
from numpyro import distributions
from numpyro.distributions import Distribution, transforms

from jaxattn.fitting.data.study import Study
from jaxattn.fitting.optimise import smoothing
from jaxattn.models.parameters import REAL, Parameter, Scales, Support, evaluated
from jaxattn.tables.table import InputError, listing

CORRELATION = "correlation"
_MOST_COEFFICIENTS = 40
_LKJ_CONCENTRATION = 2.0
_NO_DECAY = 0.1  # stands in for a decay of 0, which would be no prior


@dataclass(frozen=True)
class Effect:
    """One variable of the posterior: a number, or the several terms of a formula or a vector."""

    name: str
    labels: tuple[str, ...]  # of the coefficients that it gives
    prior: Distribution  # of the population's value
    centre: Float[np.ndarray, " term"]  # that prior's median and width, on the link's scale
    scale: Float[np.ndarray, " term"]
    link: Support = REAL  # carries it to the coefficients
    terms: tuple[str, ...] = ()  # with these, it is reported on the link's scale
    prefix: str = ""  # the name of that scale
    mixing: Float[np.ndarray, "term label"] | None = None  # acts before the link
    place: slice = field(default_factory=lambda: slice(0))  # in a group's row
    varies: Bool[np.ndarray, " term"] = field(default_factory=lambda: np.ones(1, bool))
    priors: dict[str, Distribution] = field(default_factory=dict)  # the population's, any spread's

    @property
    def variable(self) -> str:
        return f"{self.prefix}_{self.name}" if self.prefix else self.name

    @property
    def reported(self) -> Support:
        """The link between a row and the reported values."""
        return REAL if self.terms else self.link

    def coefficients(self, rows: Any, xp: Any) -> dict[str, Any]:
        own = rows[..., self.place]
        own = own if self.mixing is None else (own[..., None] * self.mixing).sum(-2)
        own = self.link.from_link(own, xp)
        return {label: own[..., index] for index, label in enumerate(self.labels)}


def _bounded(usual: Support, ends: Any) -> Support:
    lower, upper = (
        own if end is None else end
        for own, end in zip(usual[:2], ends or (None, None), strict=True)
    )
    return Support(lower, upper)


def inside(link: Support, value: Any, margin: Any) -> Any:
    """Move values that are outside some limits, or on them, a little way in."""
    margin = np.minimum(margin, (link.upper - link.lower) / 4) if link.link else 0
    value = np.where(value <= link.lower, link.lower + margin, value)
    return np.where(value >= link.upper, link.upper - margin, value)


def _on_link(
    usual: Support, link: Support, typical: float, width: float
) -> tuple[float, float, float]:
    """Return a typical value within bounds, and its prior's width on their link and without it."""
    plain = 2 * width * abs(typical) if usual.link else width
    if link[:2] == usual[:2]:
        return typical, width, plain
    return float(inside(link, typical, plain / 4)), 1.0 if link.link else plain, plain


def _number(
    name: str, usual: Support, ends: Any, typical: float, width: float, prior: tuple[Any, ...] = ()
) -> Effect:
    link = _bounded(usual, ends)
    typical, width, plain = _on_link(usual, link, typical, width)
    centre, scale = np.array([link.to_link(typical)], float), np.array([width], float)
    if prior and link[:2] == usual[:2]:
        found = getattr(distributions, prior[0])(*prior[1:])
    elif link.link == "logit":
        found = distributions.Uniform(link.lower, link.upper)
    elif not link.link:
        found = distributions.Normal(centre, scale)
    elif link.lower == 0 and usual.link:
        found = distributions.LogNormal(centre, scale)
    else:
        limit = {"low": link.lower} if link.upper == np.inf else {"high": link.upper}
        found = distributions.TruncatedNormal(typical, plain, **limit)
    return Effect(name, (name,), found, centre, scale, link)


def _several(
    name: str, labels: Any, terms: Any, centre: np.ndarray, scale: np.ndarray, **more: Any
) -> Effect:
    return Effect(
        name,
        tuple(labels),
        distributions.Normal(centre, scale),
        centre,
        scale,
        terms=tuple(map(str, terms)),
        **more,
    )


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


def _between_groups(study: Study) -> Iterator[str]:
    """Name the coefficients that no group's own trials tell from those before them."""
    for name in study.model.formulas:
        _, labels, matrix = study.terms[name]
        unit = matrix / np.maximum(np.abs(matrix).max(0), 1e-300)  # type: ignore[arg-type]
        products = np.array([unit[rows].T @ unit[rows] for rows in study.members])
        ranks = [np.linalg.matrix_rank(products[:, :n, :n]) for n in range(1, len(labels) + 1)]
        yield from np.array(labels)[np.diff(ranks, axis=0, prepend=0).max(1) <= 0]


def links(study: Study) -> dict[str, Support]:
    """Return the link through which each formula acts."""
    by_name, bounds = study.model.by_name, study.options.bounds
    found = {
        name: _bounded(by_name[name].sought, bounds.get(name)) for name in study.model.formulas
    }
    if pinned := [name for name, link in found.items() if not link.lower < link.upper]:
        raise InputError(
            f"--bound leaves {pinned[0]} no room. Give it a number in place of a formula."
        )
    return found


def _of_parameter(
    study: Study, parameter: Parameter, scales: Scales, held: Mapping[str, float]
) -> Iterator[Effect]:
    name = parameter.name
    usual = parameter.sought
    vector = parameter.vector
    bounds = study.options.bounds
    (_, labels, matrix), typical = study.terms[name], parameter.typical_value(scales)
    width = evaluated(parameter.prior_width, scales) or (
        1.0 if usual.link else 2 * parameter.natural_size(scales)
    )
    if vector and vector.roughness is not None:
        # Its terms are the penalty's own modes, so that each group's curve is smooth too.
        # A slight penalty on slopes tells the level from the other modes that cost nothing.
        slopes = np.diff(np.eye(len(labels)), axis=0)
        penalties, modes = np.linalg.eigh(vector.roughness + 1e-6 * slopes.T @ slopes)
        modes *= np.sign(modes[0])
        scale = (
            1 / (width**2 * len(labels))
            + (study.model.smoothness or smoothing.FIRST) * penalties.clip(0)
        ) ** -0.5
        centre = (np.full(len(labels), usual.to_link(typical)) @ modes).round(6) + 0.0
        terms = np.array([f"mode {number}" for number in range(len(labels))])
        yield _several(
            name, labels, terms, centre, scale, link=usual, prefix=usual.link, mixing=modes.T
        )
        return
    if vector:
        alone = ~np.resize(vector.hidden, len(labels)).astype(bool)
        decay = np.resize(vector.decay, len(labels))
        centre = np.where(alone, typical, 0.0)
        scale = np.where(alone, width * vector.sizes, np.where(decay > 0, decay, _NO_DECAY) ** -0.5)
        prefix, terms = "", np.array([label.removeprefix(f"{name}.") for label in labels])
    elif name in study.model.formulas:
        link = links(study)[name]
        typical, width, _ = _on_link(usual, link, typical, width)
        centre, scale = _for_coefficients(matrix, link.to_link(typical), width)  # type: ignore[arg-type]
        alone = np.zeros(len(labels), bool)
        prefix, terms = link.link, np.array([label[len(name) + 1 : -1] for label in labels])
    else:
        if labels and name not in held:
            yield _number(name, usual, bounds.get(name), typical, width, parameter.prior)
        return
    is_free, alone = ~np.isin(labels, list(held)), alone | np.isin(labels, list(bounds))
    if (rest := is_free & ~alone).any():
        yield _several(
            name,
            np.array(labels)[rest].tolist(),
            terms[rest],
            centre[rest],
            scale[rest],
            prefix=prefix,
        )
    for index in np.flatnonzero(is_free & alone):
        yield _number(labels[index], REAL, bounds.get(labels[index]), centre[index], scale[index])


def _checked(variable: str, prior: Any, size: int, link: Support) -> Distribution:
    if not isinstance(prior, Distribution) or prior.is_discrete:
        raise InputError(f"priors[{variable!r}] must be a continuous NumPyro distribution.")
    if prior.shape() not in ((), (1,), (size,)):
        raise InputError(
            f"priors[{variable!r}] has shape {prior.shape()}, but must be for one value or {size}."
        )
    ends = transforms.biject_to(prior.support)(np.repeat([[-700.0], [700.0]], size, axis=1))
    if (ends < link.lower - 1e-6).any() or (ends > link.upper + 1e-6).any():
        raise InputError(
            f"priors[{variable!r}] allows values outside {link.lower:g} to {link.upper:g}. "
            "Truncate it, or choose a distribution on that range."
        )
    return prior


def _priors(effect: Effect, given: Mapping[str, Any]) -> dict[str, Distribution]:
    def chosen(name: str, usual: Distribution, size: int, link: Support) -> dict[str, Distribution]:
        return {name: _checked(name, given[name], size, link) if name in given else usual}

    varies, variable = effect.varies, effect.variable
    if not varies.any():
        return chosen(variable, effect.prior, varies.size, effect.reported)
    population = chosen(f"population_{variable}", effect.prior, varies.size, effect.reported)
    spread = distributions.HalfNormal(effect.scale[varies] / 2)
    return population | chosen(f"spread_{variable}", spread, int(varies.sum()), Support(0))


def effects(study: Study, held: Mapping[str, float], priors: Mapping[str, Any]) -> list[Effect]:
    """List what is to be sampled, given the coefficients that are not, and the user's priors."""
    # The priors are the same for every group.
    scales = Scales(**{name: np.median(each) for name, each in vars(study.scales).items()})
    scales.median = np.median(study.trials.rt)
    same, found, first = {*study.options.shared, *_between_groups(study)}, [], 0
    for parameter in study.model.parameters:
        if (
            first + sum(n not in held for n in study.terms[parameter.name].labels)
            > _MOST_COEFFICIENTS
        ):
            raise InputError(
                f"A Bayesian fit takes up to {_MOST_COEFFICIENTS} coefficients. "
                f"Simplify {parameter.name}."
            )
        for effect in _of_parameter(study, parameter, scales, held):
            varies = np.array([not same & {parameter.name, label} for label in effect.labels])
            place = slice(first, first := first + varies.size)
            effect = replace(effect, place=place, varies=varies & (study.sizes.size > 1))
            found.append(replace(effect, priors=_priors(effect, priors)))
    if not found:
        raise InputError("Every parameter is fixed, so there is nothing to sample.")
    return found


def correlation_prior(found: list[Effect], priors: Mapping[str, Any]) -> Distribution:
    """Return the prior on the correlations (Lewandowski, Kurowicka and Joe 2009)."""
    if (count := sum(effect.varies.sum() for effect in found)) < 2:
        raise InputError("--correlated needs two coefficients that vary over the groups of --by.")
    prior = priors.get(CORRELATION) or distributions.LKJCholesky(int(count), _LKJ_CONCENTRATION)
    if not isinstance(prior, distributions.LKJCholesky) or prior.shape() != (count, count):
        raise InputError(f"priors[{CORRELATION!r}] must be an LKJCholesky of dimension {count}.")
    return prior


def check_names(priors: Mapping[str, Any], known: list[str]) -> None:
    if unknown := [name for name in priors if name not in known]:
        choices = listing(dict.fromkeys(known), 2 * _MOST_COEFFICIENTS)
        raise InputError(f"priors names {unknown[0]!r}, which is not one of {choices}.")


def outline(prior: Distribution) -> dict[str, Any]:
    """Return a prior's class and arguments, as JSON holds them."""
    arguments = {
        name: np.asarray(getattr(prior, name), float).astype(str).tolist()
        for name in prior.arg_constraints
    }
    found: dict[str, Any] = {"name": type(prior).__name__, "arguments": arguments}
    if "Truncated" in found["name"] and hasattr(prior, "base_dist"):
        found["base_dist"] = outline(prior.base_dist)
    return found | ({"dimension": prior.dimension} if hasattr(prior, "dimension") else {})


def describe(outlined: Mapping[str, Any]) -> str:
    def shown(value: Any) -> str:
        numbers = [f"{float(number):.3g}" for number in np.ravel(value)]
        return numbers[0] if len(set(numbers)) == 1 else f"[{', '.join(numbers)}]"

    arguments = [describe(outlined["base_dist"])] if "base_dist" in outlined else []
    arguments += [f"{name}={shown(value)}" for name, value in outlined["arguments"].items()]
    return f"{outlined['name']}({', '.join(arguments)})"


def rebuilt(outlined: Mapping[str, Any]) -> Distribution | str:
    """Return a saved prior, or its description if its arguments do not make it."""
    arguments: dict[str, Any] = {
        name: np.array(v, float) for name, v in outlined["arguments"].items()
    }
    arguments |= {"base_dist": rebuilt(outlined["base_dist"])} if "base_dist" in outlined else {}
    arguments |= {"dimension": outlined["dimension"]} if "dimension" in outlined else {}
    kind = getattr(distributions, outlined["name"], None)
    try:
        return kind(**arguments) if issubclass(kind, Distribution) else describe(outlined)  # type: ignore[arg-type,misc]
    except (TypeError, ValueError, AssertionError):
        return describe(outlined)
