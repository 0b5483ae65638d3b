"""How each element of a batch fared."""

from jaxattn._numerics.status import StatusCode


class Status(StatusCode):
    """The values of a result's `status`. Unless it is OK, the result's numbers are NaN."""

    OK = 0, "ok"
    NOT_CONVERGED = 1, "the gap stayed above the tolerance; use float64, or raise the tolerance"
    TOO_MANY_STAGES = 2, "the path has more stages than max_stages; raise it"
    INACCURATE = (
        3,
        "the covariance is too nearly singular for this precision; use float64, "
        "or drop a source that nearly repeats others",
    )
    NO_EQUILIBRIUM = 4, "no noise levels were found from which no provider gains by deviating"
    UNFOLLOWABLE = (
        5,
        "some noise levels leave the reader no uniformly optimal strategy, so "
        "the payoffs there are undefined and no equilibrium can be confirmed",
    )
    COVARIANCE_NOT_FINITE = 10, "covariance must be finite"
    ASYMMETRIC = 11, "covariance must be symmetric"
    INDEFINITE = 12, "covariance must be positive semi-definite"
    BAD_WEIGHTS = 13, "weights must be finite"
    BAD_NOISE = 14, "noise must be positive and finite"
    BAD_BUDGET = 15, "budget must be finite and not negative"
    BAD_ATTENTION = 16, "attention must be finite and not negative"
    BAD_LIMITS = 17, "limits must have 0 <= lower <= upper, and sum(lower) <= budget <= sum(upper)"
    BAD_DISCOUNT_RATE = 18, "discount_rate must be positive and finite"
