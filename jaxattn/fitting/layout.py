"""The optimiser's variables for one boundary: what they mean, and their limits.

They are the boundary's coordinates, the numbers of a user's drift, and then each term's variables.
"""

import copy
from typing import Any, NamedTuple

import numpy as np

from jaxattn._numerics.optimiser import Box
from jaxattn.ddm.model import SPREADS
from jaxattn.fitting import blocks, optimal, terms, variability
from jaxattn.fitting.design import VALUES
from jaxattn.fitting.families import BOUNDARY_PARAMETERS
from jaxattn.fitting.family import Family
from jaxattn.fitting.modules import Own, OwnFamily
from jaxattn.fitting.study import Study
from jaxattn.fitting.terms import Term
from jaxattn.fitting.variability import RelativeRange, Reparameterisation
from jaxattn.tables.table import InputError, listing

PER_BLOCK = ("start", "noise", "start_range", *BOUNDARY_PARAMETERS)  # each value needs a solve
_IN_EVIDENCE_UNITS = ("drift", "gaze", "start", "noise", "drift_sd", "start_range")
_MOST_LAPSES = 0.9
_CENTRE, _RANGE = "non_decision", "non_decision_range"
_INSIDE = 1 - 1e-12  # so that rounding does not carry a value past its limit


class Part(NamedTuple):
    """A term's place among the variables."""

    variables: slice
    basis: np.ndarray  # groups by coefficients by variables
    estimable: np.ndarray  # groups by coefficients


def _sizes_and_limits(study: Study) -> dict[str, tuple[np.ndarray, ...]]:
    """Return each parameter's natural size in each group, and its default limits."""
    (time, height, _), noise, ones = study.units, study.noise_unit, np.ones(study.sizes.size)
    rate, anything = height / time, (-np.inf, np.inf)
    contrast = 1.0
    if study.options.values:
        upper, lower = (study.design.covariates[name] for name in VALUES)
        contrast = np.sqrt(np.mean((upper - lower) ** 2)) or 1.0
    centre = study.fixed(_CENTRE) if study.terms[_CENTRE].matrix is None else None
    found: dict[str, tuple[Any, ...]] = {
        "drift": (rate / contrast, *anything),
        "gaze": (rate, *anything),
        "discount": (ones, 0, 1),
        "non_decision": (0.3 * time, (study.fixed(_RANGE) or 0) / 2 / _INSIDE, study.summary.last),
        "start": (0.7 * height, *anything),
        "noise": (0.7 * noise, 1e-4 * noise, np.inf),
        "lapse": (0.2 * ones, 0, _MOST_LAPSES),
        "leak": (2 / time, *anything),
        "drift_sd": (2 * rate, 0, np.inf),
        "start_range": (2 * height, 0, np.inf),
        "non_decision_range": (time, 0, 2 * _INSIDE * centre if centre else np.inf),
    }
    return {name: tuple(each * ones for each in row) for name, row in found.items()}


class Layout:
    """One boundary's variables. Arrays have a row for each group."""

    def __init__(self, study: Study, family: Family) -> None:
        options, count = study.options, study.sizes.size
        self.study, self.family, self.direct = study, family, family.name in options.direct
        self.names = options.terms_of(family)
        self.unit_term = None
        if family.sets_unit and "drift" in self.names and study.terms["drift"].size:
            self.unit_term = optimal.unit_term(study.terms["drift"].labels)

        self.shape_size = 0 if self.direct else family.width
        limits = np.zeros((self.shape_size, 2))
        limits[: len(family.limits)] = np.reshape(family.limits, (-1, 2))[: self.shape_size]
        self.box = Box(*np.tile(limits.T[:, None], (1, count, 1)))
        self.shared, self.decay = np.zeros(self.shape_size, bool), np.zeros(self.shape_size)
        self.variables = {
            name: np.flatnonzero(np.equal(family.coordinates, name))
            for name in (() if self.direct else family.coordinates)
        }
        if isinstance(family, OwnFamily):
            self._constrain_numbers(family.own, 0)
        if options.drift:
            self._append(np.full((2, count, len(options.drift.labels)), [[[-np.inf]], [[np.inf]]]))
            self._constrain_numbers(options.drift, self.shape_size)
        self.coordinate_count = self.size

        self.parts: dict[str, Part] = {}
        usual = _sizes_and_limits(study)
        for name in sorted(self.names, key=lambda name: name in BOUNDARY_PARAMETERS):
            self._add_term(name, *(usual.get(name) or self._of_boundary(name)))
        if not self.size:
            # With nothing to fit, one fixed variable lets the search evaluate the model as usual.
            self._append(np.zeros((2, count, 1)))
        self.reparameterisation = self._reparameterise()
        self.blocks = self._pack(None)

    @property
    def size(self) -> int:
        return self.shared.size

    @property
    def per_block(self) -> list[str]:
        """The terms and covariates that the trials of a block have in common."""
        own = self.family.own.keys if isinstance(self.family, OwnFamily) else ()
        return [*(name for name in self.names if name in PER_BLOCK), *own]

    @property
    def per_trial(self) -> list[str]:
        options = self.study.options
        own = options.drift.keys if options.drift else VALUES[: len(options.values)]
        return [*(name for name in self.names if name not in PER_BLOCK), *own]

    def _pack(self, like: blocks.Blocks | None) -> blocks.Blocks:
        study, trials = self.study, self.study.trials
        return blocks.pack(
            study.design,
            self.per_block,
            trials.rt,
            trials.choice,
            solves_each=study.solves_each,
            by_paths=study.options.by_paths,
            like=like,
        )

    def _append(self, limits: np.ndarray) -> slice:
        first, added = self.size, limits.shape[-1]
        self.box = Box(*np.concatenate([self.box, limits], axis=-1))
        self.shared, self.decay = (np.pad(each, (0, added)) for each in (self.shared, self.decay))
        return slice(first, first + added)

    def _bound(self, label: str, variables: slice | int, scale: np.ndarray | float) -> None:
        ends = self.study.options.bounds.get(label, (None, None))
        for limit, end in zip(self.box, ends, strict=True):
            if end is not None:
                limit[:, variables] = end / scale

    def _constrain_numbers(self, own: Own, first: int) -> None:
        shared = self.study.options.shared
        for i, (label, scale) in enumerate(zip(own.labels, own.scales, strict=True)):
            self.variables[label] = np.array([first + i])
            self.shared[first + i] = label in shared or own.role in shared
            # Groups that share a weight share its penalty.
            sharers = self.study.sizes.size if self.shared[first + i] else 1
            self.decay[first + i] = self.study.options.weight_decay * own.in_network[i] / sharers
            self._bound(label, first + i, scale)

    def _of_boundary(self, name: str) -> tuple[np.ndarray, ...]:
        parameter = self.family.parameters[self.family.names.index(name)]
        size = parameter.size(self.study.units)
        if self.unit_term is not None:
            # In the units of the ratings, where the drift is about one natural size a rating.
            size = size / np.abs(self.parts["drift"].basis[:, self.unit_term]).max(1)
        return size, parameter.lower * size, parameter.upper * size

    def _add_term(self, name: str, size: np.ndarray, lower: np.ndarray, upper: np.ndarray) -> None:
        study, options, term = self.study, self.study.options, self.study.terms[name]
        labels = term.labels[: term.size]
        shared = np.array([name in options.shared or n in options.shared for n in labels], bool)
        singly = bool({*options.bounds, *options.shared}.intersection(labels) - {name})
        unsigned = term.signed(study.trials.sign if name == "drift" else None)
        basis = terms.basis(unsigned, study.members, shared, singly)
        scale = np.where(shared, np.median(size), size[:, None]) / basis.reach
        # With a multiple of the usual size for a limit, a shared value takes the loosest.
        loosest = np.array([lower.min(), upper.max()])[:, None, None]
        ends = np.where(shared, loosest, np.array([lower, upper])[..., None]) / scale
        if name in SPREADS:
            ends[0] = variability.LEAST
        own = self._append(
            ends if basis.are_values else np.full_like(ends, [[[-np.inf]], [[np.inf]]])
        )
        if basis.are_values:
            self._bound(name, own, scale)
        for i, label in enumerate(labels):
            self._bound(label, own.start + i, scale[:, i])
        least, most = (limit[:, own] for limit in self.box)
        if basis.are_values:
            # A bound of 0 on a parameter that must stay above it means the default.
            least[:] = np.where((least == 0) & (ends[0] > 0) & (most > ends[0]), ends[0], least)
        if (least > most).any():
            raise InputError(
                f"--bound leaves {name} no room within its usual limits. Give both ends."
            )
        least[~basis.estimable] = most[~basis.estimable] = 0
        self.shared[own] = shared
        self.parts[name] = Part(own, basis.to_coefficients * scale[:, None, :], basis.estimable)
        self.variables[name] = np.arange(own.start, own.stop)

    def _relative_range(self) -> RelativeRange | None:
        """Make the range of non-decision time relative to its centre, unless the user ties it."""
        study = self.study
        if _RANGE not in self.parts or not (study.terms[_RANGE].size and study.terms[_CENTRE].size):
            return None
        centre, (variable, *_) = self.parts[_CENTRE], self.variables[_RANGE]
        is_tied = self.shared[variable] and not self.shared[centre.variables].all()
        if is_tied or study.terms[_RANGE].matrix is not None or _RANGE in study.options.bounds:
            return None
        typical = np.maximum(study.delay(0.75), study.summary.median / 3)
        matrix = study.terms[_CENTRE].matrix
        typical[:] = np.median(typical) if self.shared[variable] else typical
        self.box.upper[:, variable] = 2 * _INSIDE * typical / self.parts[_RANGE].basis[:, 0, 0]
        weights = [
            (basis if matrix is None else matrix[rows] @ basis) / size
            for rows, basis, size in zip(study.members, centre.basis, typical, strict=True)
        ]
        return RelativeRange(
            int(variable), centre.variables, typical, variability.extreme_trials(weights)
        )

    def _reparameterise(self) -> Reparameterisation:
        relative, softened = self._relative_range(), np.zeros(self.size, bool)
        self.least = np.full(self.size, np.nan)  # the value that stands for a variability of 0
        for name in self.parts.keys() & set(SPREADS):
            softened[self.variables[name]] = self.study.terms[name].matrix is None
            self.least[self.variables[name]] = variability.LEAST
        for limit in (*self.box, self.least):
            limit[..., softened] = variability.to_search(limit[..., softened])
        return Reparameterisation(softened, relative)

    def regrouped(
        self, members: list[np.ndarray], parents: np.ndarray, pools: np.ndarray
    ) -> "Layout":
        """Return the layout for new groups, whose variables mean what their parents' mean."""
        new = copy.copy(self)
        new.study = self.study.regrouped(members, parents, pools)
        new.box = Box(*(limit[parents] for limit in self.box))
        new.parts = {
            name: Part(part.variables, part.basis[parents], part.estimable[parents])
            for name, part in self.parts.items()
        }
        new.reparameterisation = self.reparameterisation.of_groups(parents)
        new.blocks = new._pack(self.blocks)
        return new

    def roughness(self) -> np.ndarray:
        """Return the matrix that the smoothness multiplies in the penalty."""
        own = np.zeros((0, 0)) if self.direct else self.family.roughness()
        return np.pad(own, (0, self.size - len(own)))

    def idle(self, groups: np.ndarray, x: np.ndarray) -> np.ndarray:
        """Mark the variables that do nothing at these points."""
        idle = self.reparameterisation.idle(groups, x)
        return idle if self.direct else idle | self.family.idle(x)

    def leaves_no_decision(self, groups: np.ndarray, x: np.ndarray) -> np.ndarray:
        """Say where the non-decision time alone reaches past nine in ten of the responses.

        In a small group, instant decisions and a range from the fastest response to the slowest
        can beat every real maximum. Like a spike, that is no estimate.
        """
        study, relative = self.study, self.reparameterisation.relative
        if relative is None or study.trials.deadline or study.design.is_truncated:
            return np.zeros(len(x), bool)
        centre = relative.least_centre(groups, x)[0] * relative.typical[groups]
        latest = centre + self.coefficients(_RANGE, groups, x)[:, 0] / 2
        return latest > study.summary.plateau[groups] / 2

    def coefficients(self, name: str, groups: np.ndarray, x: np.ndarray) -> np.ndarray:
        """Return a term's coefficients, with a row for each entry of `groups`."""
        part = self.parts[name]
        x = self.reparameterisation.to_linear(groups, x) if name in SPREADS else x
        return np.einsum("pij,pj->pi", part.basis[groups], x[:, part.variables])

    def without_least_spreads(self, x: np.ndarray) -> np.ndarray:
        """Make 0 of any spread that ended on its least value."""
        return np.where(x == self.least, 0, x)

    def knees(self) -> np.ndarray:
        """Return the k of each variability that has one, as groups by `fitted`, and else 0."""
        found = np.zeros((self.study.sizes.size, len(self.fitted)))
        for column, label in enumerate(self.fitted):
            if label in SPREADS and self.reparameterisation.softened[self.variables[label]].any():
                found[:, column] = variability.KNEE * self.parts[label].basis[:, 0, 0]
        return found

    def unit(self, groups: np.ndarray, x: np.ndarray) -> np.ndarray:
        """Return the size of a reported unit of evidence in fitted ones."""
        if self.unit_term is None:
            return np.ones(len(x))
        slope = np.abs(self.coefficients("drift", groups, x)[:, self.unit_term])
        return np.where(slope > 0, slope, np.nan)

    def estimates(self, groups: np.ndarray, x: np.ndarray) -> dict[str, np.ndarray]:
        """Return all that a model needs, fitted or fixed, in the reported units."""
        study, unit = self.study, self.unit(groups, x)
        found = study.lapse_times(groups)
        if not self.direct:
            found |= self.family.report(x, study.units_of(groups), unit)
        if own := study.options.drift:
            numbers = x[:, self.shape_size : self.coordinate_count] * own.scales
            found |= zip(own.labels, numbers.T, strict=True)
        for name, part in self.parts.items():
            term: Term = study.terms[name]
            values = np.full((len(x), len(term.labels)), term.fixed, float)
            if term.fixed is None:
                values = np.where(
                    part.estimable[groups], self.coefficients(name, groups, x), np.nan
                )
            values = values.T / (unit if name in _IN_EVIDENCE_UNITS else 1)
            found |= zip(term.labels, values, strict=True)
        if self.family.sets_unit:
            found["noise"] = found["noise"] / np.sqrt(2)
        return found

    def fitted_values(self, groups: np.ndarray, x: np.ndarray) -> np.ndarray:
        """Return the estimates that `fitted` names, as columns."""
        with np.errstate(all="ignore"):
            found = self.estimates(groups, x)
        columns = [found[label] for label in self.fitted]
        return np.reshape(columns, (len(columns), groups.size)).T

    @property
    def shown(self) -> list[str]:
        """The estimates in the table."""
        own = self.study.options.drift
        labels = [label for name in self.names for label in self.study.terms[name].labels]
        return [*(() if self.direct else self.family.names), *(own.shown if own else ()), *labels]

    @property
    def fitted(self) -> list[str]:
        """Those of them that depend on the variables."""
        terms = [self.study.terms[name] for name in self.names]
        fixed = {label for term in terms if term.fixed is not None for label in term.labels}
        bounds = self.study.options.bounds.items()
        fixed |= {"typical_time", *(n for n, (low, high) in bounds if low == high is not None)}
        if self.unit_term is not None:
            fixed ^= {"noise", self.study.terms["drift"].labels[self.unit_term]}
        return [label for label in self.shown if label not in fixed]


def check_constraints(study: Study) -> None:
    """Refuse a bound, or a request to share, that names nothing that is fitted."""
    options, modules = study.options, study.options.modules
    names = [n for name, term in study.terms.items() if term.size for n in (name, *term.labels)]
    names += [label for own in modules for label in own.labels]
    roles = [own.role for own in modules]
    for option, given, known in (
        ("--bound", options.bounds, names),
        ("--shared", options.shared, roles + names),
    ):
        for label in given:
            if label not in known:
                raise InputError(
                    f"{option} {label!r} is not a fitted parameter. "
                    f"Those are {listing(dict.fromkeys(known), 20)}."
                )
    if options.shared and study.sizes.size == 1:
        raise InputError("--shared needs several groups. Name their column with --by.")
