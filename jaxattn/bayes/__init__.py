"""Bayesian fits: the model as a NumPyro distribution, and a ready hierarchical fit."""

import warnings

try:
    with warnings.catch_warnings():
        # Once a day ArviZ 0.x announces version 1, which works here too.
        warnings.filterwarnings("ignore", r"\s*ArviZ is undergoing", FutureWarning)
        # In a notebook, NumPyro's progress bar asks for widgets. It is not used here.
        warnings.filterwarnings("ignore", "IProgress not found")
        import arviz  # noqa: F401
        import numpyro  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        f'jaxattn.bayes needs {error.name}. Install it with: pip install "jaxattn[bayes]"',
        name=error.name,
    ) from error

from jaxattn.bayes.distribution import Responses
from jaxattn.bayes.hierarchical import fit
from jaxattn.bayes.posterior import Posterior

__all__ = ["Posterior", "Responses", "fit"]
