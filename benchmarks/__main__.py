"""Run every benchmark, and print one table."""

import argparse
import os

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import jax

from benchmarks import (
    attention,
    attention_survey,
    collapse,
    coverage,
    ddm_fit,
    deadline,
    densities,
    gaze,
    harness,
    hierarchical,
    learning,
    reading,
    recovery,
    starts,
    stopping,
    sweep,
)

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--quick", action="store_true", help="only what takes under a minute")
SUBJECTS = {
    "ddm": ddm_fit,
    "reading": reading,
    "densities": densities,
    "gaze": gaze,
    "collapse": collapse,
    "coverage": coverage,
    "starts": starts,
    "recovery": recovery,
    "hierarchical": hierarchical,
    "stopping": stopping,
    "attention": attention,
    "attention-survey": attention_survey,
    "learning": learning,
    "deadline": deadline,
    "sweep": sweep,
}
parser.add_argument("--only", choices=SUBJECTS, help="one subject")
options = parser.parse_args()
jax.config.update("jax_enable_x64", True)
chosen = [module for name, module in SUBJECTS.items() if options.only in (None, name)]
harness.show([row for module in chosen for row in module.rows(options.quick)])
