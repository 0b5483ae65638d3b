"""Actions, and how each solution fared."""

import enum

from jaxattn._numerics.status import StatusCode


class Action(enum.IntEnum):
    """What to do once a delay has passed. A declaration's value is the hypothesis declared."""

    DECLARE_0 = 0
    DECLARE_1 = 1
    SAMPLE = 2


class Status(StatusCode):
    """The values of a policy's `status`."""

    OK = 0, "ok"
    NOT_CONVERGED = (
        1,
        "the bounds may be further apart than the tolerance; raise points, or the tolerance",
    )
    BAD_PROBLEM = (
        10,
        "a kernel, the hazard or a cost is invalid; build the problem outside the trace to see "
        "which",
    )
