"""Values as people type them after `--set` and `--env-arg`, and their usual mistakes in TOML."""

import ast
import re
import tomllib
from contextlib import suppress
from itertools import accumulate
from typing import Any

from everyturn.errors import UsageError

DEEPEST = 32  # levels of tables and lists
BACKSLASHES = (
    "Between double quotes, a backslash starts an escape. Write a Windows path with forward "
    "slashes, or between single quotes."
)

_CURLY_QUOTE = "[\u2018-\u201f\u00ab\u00bb]"
_STRAIGHT_QUOTES = 'Use straight quotes (") in place of curly ones.'
_WORDS = {"true": True, "false": False, "none": None, "null": None}
_COMMA_NUMBER = r"[-+]?\d+(,\d+)+(\.\d+)?"
_STRING_OR_COMMENT = re.compile(  # an unclosed string matches too, or the search is quadratic
    r'"""(?:\\.|"{1,2}(?!")|[^"\\])*+"{0,5}|'
    r"'''(?:'{1,2}(?!')|[^'])*+'{0,5}|"
    r'"(?:\\.|[^"\\\n])*+"?|'
    r"'[^'\n]*+'?|#[^\n]*+",
    re.DOTALL,
)
_TOML_MISTAKES = {
    _CURLY_QUOTE: _STRAIGHT_QUOTES,
    "\u00a0": "Use plain spaces in place of non-breaking ones.",
    r'"[^"]*\\': BACKSLASHES,
    r"(?i)=\s*(none|null)\b": "TOML has no None. Leave the key out, or use --set KEY=None.",
    r"(?i)=\s*(true|false|yes|no|on|off)\b": "Write true or false, in lower case.",
    rf"=\s*{_COMMA_NUMBER}": "Write numbers as 1000 or 0.5, and lists as [64, 64].",
    r"=\s*[A-Za-z]": "Put text between quotes.",
}


def setting(key: str, text: str) -> Any:
    """As TOML or Python would read `text`, or else the text itself."""
    _require_straight_quotes(key, text)
    require_shallow(text, f"The value of {key:.100}")
    if re.fullmatch(_COMMA_NUMBER, text) and re.search(r",0\d", text):  # 256,256 is a list
        raise UsageError(f"{key}={text:.100} has a comma in a number. Write it as 1000 or 0.001.")
    with suppress(ValueError):
        value = _toml(text)
        return text if hasattr(value, "isoformat") else value  # a name that looks like a date
    with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        return ast.literal_eval(_Words().visit(ast.parse(text, mode="eval")))
    return text


def name(key: str, text: str) -> str | None:
    """A name or a path, in or out of quotes. The folder 1.10 must not become 1.1."""
    _require_straight_quotes(key, text)
    if not re.fullmatch(r"""(["']).*\1""", text):
        return None if text == "None" else text
    with suppress(ValueError):
        return _toml(text)
    return text[1:-1]


def env_argument(key: str, text: str) -> Any:
    """A `setting` that nothing will validate, so a reading that is in doubt is refused."""
    value = text if text == "none" else setting(key, text)  # it is often the name of a mode
    if re.fullmatch(_COMMA_NUMBER, text):
        advice = "Write one number without commas, and several in brackets."
    elif value == text and re.match(r"(?i)(yes|no|on|off|none)$|[\[{(\u2212\u2013]", text):
        advice = (
            "Write true, false, None, a number or a valid list. Put text between two kinds of "
            f'quotes, so that the shell leaves one: "{text!r:.100}".'
        )
    else:
        return value
    raise UsageError(f"{key}={text:.100} could be meant in two ways. {advice}")


def require_shallow(text: str, what: str) -> None:
    """Call it before parsing, whose time and memory grow with the square of a key's depth."""
    bare = _STRING_OR_COMMENT.sub("_", text)
    depths = accumulate(1 if each in "[{(" else -1 for each in re.findall(r"[][{}()]", bare))
    dotted_key = rf"(?:\.[ \t]*+[\w-]++[ \t]*+){{{DEEPEST}}}"
    if max(depths, default=0) > DEEPEST or re.search(dotted_key, bare):
        raise too_deep(what)


def too_deep(what: str) -> UsageError:
    return UsageError(f"{what} is nested more than {DEEPEST} levels deep, which is the limit.")


def toml_hint(text: str, error: ValueError) -> str:
    """The line of `text` that TOML's `error` names, and how to mend it."""
    found = re.search(r"at line (\d+)", str(error))
    if not found:
        return ""
    line = text.split("\n")[int(found[1]) - 1].strip()[:200]
    advice = (each for pattern, each in _TOML_MISTAKES.items() if re.search(pattern, line))
    return f"\n  {line}\n{next(advice, '')}".rstrip()


def _toml(text: str) -> Any:
    (value,) = tomllib.loads(f"value = {text}").values()
    return value


def _require_straight_quotes(key: str, text: str) -> None:
    if re.match(rf"[\[( ]*{_CURLY_QUOTE}", text):
        raise UsageError(f"{key}={text:.100} cannot be read. {_STRAIGHT_QUOTES}")


class _Words(ast.NodeTransformer):
    """Reads true, false, none and null in any case."""

    def visit_Name(self, node: ast.Name) -> ast.expr:
        word = node.id.lower()
        return ast.Constant(_WORDS[word]) if word in _WORDS else node
