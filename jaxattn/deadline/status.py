"""Actions, and how each solution fared."""

import enum


class Action(enum.IntEnum):
    """What to do once a delay has passed. A declaration's value is the hypothesis declared."""

    DECLARE_0 = 0
    DECLARE_1 = 1
    SAMPLE = 2


class Status(enum.IntEnum):
    """The values of a policy's `status`. Unless it is OK, its risks are NaN."""

    OK = 0
    NOT_CONVERGED = 1
    BAD_PROBLEM = 10

    @property
    def message(self) -> str:
        """What went wrong, and the remedy."""
        return _MESSAGES[self]


_MESSAGES = {
    Status.OK: "ok",
    Status.NOT_CONVERGED: "the bounds may be further apart than the tolerance; raise points, "
    "or the tolerance",
    Status.BAD_PROBLEM: "a kernel, the hazard or a cost is invalid; build the problem outside "
    "the trace to see which",
}
