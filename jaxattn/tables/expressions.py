"""The columns that a formula or a condition names."""

import keyword
import re
from collections.abc import Iterable

QUOTED = r"""`[^`]*`|"[^"]*"|'[^']*'"""
# Other signs could be arithmetic, so a name that has them needs its backticks.
_TYPABLE = re.compile(r"[^\W\d][\w. \[\]]*")
_SYNTAX = {"and", "or", "not", "in", "is", "if", "else", "for", "True", "False", "None"}
_NAME = re.compile(r"`([^`]+)`|(?<![\w.])([^\W\d]\w*(?:\.\w+)*)(?![\w.]|\s*\(|\s*=(?!=))")
_RECEIVER = re.compile(r"(?<![\w.])(?!np\.|contr\.)([^\W\d]\w*)(?:\.\w+)+\s*\(")


def _is_odd(name: str) -> bool:
    if name.isidentifier():
        return keyword.iskeyword(name) and name not in _SYNTAX
    return bool(_TYPABLE.fullmatch(name))


def with_backticks(expression: str, header: Iterable[object]) -> str:
    """Quote the columns, such as `key_resp.rt` and `Zone Type`, that Python would misread."""
    odd = sorted(filter(_is_odd, (str(label).strip() for label in header)), key=len, reverse=True)
    if not odd:
        return expression
    names = "|".join(map(re.escape, odd))
    return re.sub(
        rf"{QUOTED}|(?<![\w.])({names})(?!\w|\s*\()",
        lambda found: f"`{found[1]}`" if found[1] else found[0],
        expression,
        flags=re.IGNORECASE,
    )


def names_in(expression: str, header: Iterable[object]) -> list[str]:
    """Return the words of an expression that may be columns, such as x in `x.mean()`."""
    expression = with_backticks(expression, header)
    code = re.sub(QUOTED, lambda found: found[0] if found[0][0] == "`" else " ", expression)
    names = [quoted or bare for quoted, bare in _NAME.findall(code) if not keyword.iskeyword(bare)]
    return list(dict.fromkeys([*names, *_RECEIVER.findall(re.sub(QUOTED, " ", expression))]))


def as_typed(name: str) -> str:
    """Spell a column for a condition that a message advises."""
    is_plain = _is_odd(name) or (name.isidentifier() and not keyword.iskeyword(name))
    return name if is_plain else f"`{name}`"
