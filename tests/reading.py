"""Running `jaxattn fit` as far as the trials that it would fit, and following its advice."""

import contextlib
import io
import re
import shlex
from pathlib import Path
from unittest import mock

import pytest
import typer
from comparisons import assert_allclose, assert_array_equal

from jaxattn.cli.main import app
from jaxattn.fitting.results.dry_run import DryRun

# An option in a message, with its value if that is spelled out.
_ADVICE = re.compile(
    r"""(?:[Aa]dd|[Uu]se|with|and|give|side:|encoding:) (--[a-z-]+)"""
    r"""(?: (?!in |and |to |for |too|the |if )("[^"]*"|'.*?'(?=\.)|\S*[^\s,.]))?"""
)

_COMMAND = typer.main.get_command(app)  # built once, as that takes longer than a dry run


class Refused(Exception):
    pass


def words(line, folder):
    """Split a command as a shell does, and find its files in `folder`."""
    found = []
    for word in shlex.split(line.replace("\\\n", "")):
        is_file = re.fullmatch(r"[\w./*-]+\.\w+", word) and sorted(Path(folder).glob(word))
        found += map(str, is_file or [word])
    return found


def read(arguments):
    """Return the study that these arguments of `jaxattn fit` give, and what it prints."""
    output = io.StringIO()
    with (
        mock.patch.object(DryRun, "of", wraps=DryRun.of) as spy,
        contextlib.redirect_stdout(output),
        contextlib.redirect_stderr(output),
    ):
        status = _COMMAND.main(["fit", *arguments, "--dry-run"], standalone_mode=False)
    if status:
        assert status == 2
        raise Refused(output.getvalue())
    return spy.call_args.args[0][0], output.getvalue()


def refusal(arguments):
    with pytest.raises(Refused) as caught:
        read(arguments)
    return str(caught.value)


def advice_in(message, deadline):
    """Return the options of a message's first piece of advice. Only the deadline is filled in."""
    sentences = re.split(r"(?<=\.) (?=[A-Z])", message.strip())
    options = next(filter(None, map(_ADVICE.findall, sentences)), None)
    assert options, f"no advice in: {message}"
    return {
        option: shlex.split(value) or [str(deadline)] * (option == "--deadline")
        for option, value in options
    }


def following_advice(arguments, deadline=1.5):
    """Do as each message says, until the table is read."""
    for _ in range(6):
        try:
            return read(arguments)[0]
        except Refused as error:
            for option, value in advice_in(str(error), deadline).items():
                at = arguments.index(option) if option in arguments else len(arguments)
                at = len(arguments) if option == "--no-response" else at
                arguments = [*arguments[:at], option, *value, *arguments[at + 2 :]]
    raise AssertionError(f"the advice leads nowhere: {arguments}")


def assert_same_trials(study, reference, count=None):
    """Check that a study has the first `count` of another's trials, and so would get its fit."""
    trials, expected = study.trials, reference.trials
    assert_allclose(trials.rt, expected.rt[:count], rtol=1e-12)
    toward = trials.side * (1 if trials.sign is None else trials.sign)
    assert_array_equal(toward, expected.side[:count])
    assert (trials.deadline, trials.kept_times) == (expected.deadline, {})
