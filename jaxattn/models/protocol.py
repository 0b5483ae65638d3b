"""What a model must declare in order to be fitted."""

import abc
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from jax import Array
from jaxtyping import Float, Int, PRNGKeyArray

from jaxattn.models.parameters import Parameter

Values = Mapping[str, Any]  # by name


class Distribution(Protocol):
    """The choice and the decision time of one trial. Some trials may never end."""

    def log_prob(self, t: Float[Array, ""], choice: Int[Array, ""]) -> Float[Array, ""]:
        """Return the log of their joint density at a positive time. Choices count from 0."""

    def sample(self, key: PRNGKeyArray) -> tuple[Float[Array, ""], Int[Array, ""]]:
        """Draw a time and a choice. A trial that never ends has the time inf."""


class Model(abc.ABC):
    """A model of decisions. Declare its parameters, and give its distribution.

    A fit adds the non-decision time and its range, lapses, time-outs and trimming.

    Attributes:
        parameters: Its `Parameter`s.
        columns: The table's columns of numbers that it reads.
        choices: How many there are, or their labels in order. Otherwise more than two labels are
            put in numerical or alphabetical order.
        exchangeable: False if a trial depends on earlier ones. Each group's trials then keep their
            order, and resampling takes runs of them.
        name: Its name in the results, which by default is that of its class.
    """

    parameters: Sequence[Parameter] = ()
    columns: Sequence[str] = ()
    choices: int | Sequence[object] = 2
    exchangeable: bool = True
    name: str = ""

    def trial_values(self, values: Values, data: Values) -> Values:
        """Return what `distribution` needs, in arrays whose first axis is the trials.

        This is the place for maps that are not linear, and for a scan over trials. By default it
        passes on the parameters and the columns.

        Args:
            values: Each parameter's value on each trial. A formula's coefficients are there too,
                under their names in the table.
            data: The columns. If the model is not exchangeable, the trials are one group's, in
                order, and "rt" and "choice" are among them. A time-out's choice is -1.
        """
        own = {parameter.name: values[parameter.name] for parameter in self.parameters}
        return own | {name: data[name] for name in self.columns}

    @abc.abstractmethod
    def distribution(self, values: Values, resolution: int) -> Distribution:
        """Return the distribution of one trial, given its element of each of `trial_values`.

        A fit is checked at twice the `resolution`, which is 1, 2, 4 or 8. So a numerical method
        should take its number of steps from that. A closed form can ignore it.
        """

    def initial(self, summary: Any) -> Sequence[Values]:
        """Return one or more starting points for a group, each with values for some parameters.

        The other parameters start at their typical values, and in later attempts around them.

        Args:
            summary: The group's `rt`, `choice` and `data`, its `median` response time, and the
                non-decision time, `delay`, from which this attempt starts.
        """
        return [{}]
