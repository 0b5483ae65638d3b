"""No option that is given twice is dropped."""

import pytest
import typer
from typer.testing import CliRunner

from jaxattn.cli.main import app
from jaxattn.fitting.data.options import bounds
from jaxattn.tables.table import InputError


def commands(command, words=()):
    if not hasattr(command, "commands"):
        yield words, command
    for name, inner in getattr(command, "commands", {}).items():
        yield from commands(inner, (*words, name))


COMMANDS = dict(commands(typer.main.get_command(app)))


@pytest.mark.parametrize("words", COMMANDS, ids=" ".join)
def test_every_repeated_option_is_used_or_refused(words):
    command = COMMANDS[words]
    options = [each for each in command.params if each.param_type_name == "option"]
    assert options
    for option in options:
        flag = option.opts[0]
        if option.is_flag:
            twice = [flag, *(option.secondary_opts or [flag])]
        else:
            twice = [flag, *["1"] * option.nargs, flag, *["2"] * option.nargs]
        if option.multiple or (option.is_flag and not option.secondary_opts):
            kept = command.make_context(words[-1], twice, resilient_parsing=True).params
            expected = [1, 2] if option.multiple else True
            given = kept[option.name]
            assert ([*map(float, given)] if option.multiple else given) == expected
        else:
            with pytest.raises(Exception, match=f"^{flag} is given 2 times"):
                command.make_context(words[-1], twice)


def test_the_refusal_names_the_option():
    line = "learn next prices.csv --position price --position=discount"
    done = CliRunner().invoke(app, line.split())
    assert done.exit_code == 2
    assert "--position is given 2 times, but can be given only once" in done.output


def test_a_value_that_looks_like_an_option_is_no_repeat():
    context = COMMANDS["fit",].make_context("fit", ["a.csv", "--upper", "--rt", "--rt", "time"])
    assert (context.params["upper"], context.params["rt"]) == ("--rt", "time")


def test_two_bounds_on_one_parameter_are_refused():
    assert bounds(["h=0:1", "g=:2", "h=0:1"]) == {"h": (0, 1), "g": (None, 2)}
    with pytest.raises(InputError, match="names non_decision twice"):
        bounds(["non-decision=0.1:", "non_decision=:0.5"])
