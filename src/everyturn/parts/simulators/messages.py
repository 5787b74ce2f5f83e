"""From Numba's errors to the user's line, and what to write there instead."""

import linecache
import os
import re
import sysconfig
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numba
import numpy as np
from numba.core.errors import TypingError

from everyturn.errors import EnvError

DRAW_FROM_RNG = "Draw from rng, the argument that follows the episode's seed, as in rng.normal()"
GENERATOR_NAMES = "np_random", "rng"  # where a Gymnasium environment keeps its own

_LIBRARIES = tuple(f"{Path(x).parent}{os.sep}" for x in (__file__, numba.__file__, np.__file__))
_CORE = str(Path(__file__).parents[2] / "core")
_OURS = re.compile("«(.*?)»")  # Numba wraps an error in others as text, so ours are marked
# By a pattern in Numba's message. The first that matches counts.
_ADVICE = {
    r"Can't unify return type|Cannot unify": (
        "A variable, and a function's result, must have one type on every path: not an array here "
        "and a list or a number there, nor tuples of different lengths"
    ),
    r"list\(undefined\)|imprecise type": (
        "Numba cannot tell what an empty list or dict will hold. Use an array and a count. A "
        "game's legal_actions() can yield each action"
    ),
    r"readonly array": (
        "That array is a constant, which all copies share. To make it state, annotate it in the "
        "class as np.ndarray"
    ),
    r"Untyped global name 'super'|__class__": "Name the base class, as in Base.step(self, ...)",
    r"Untyped global name": (
        "Compiled code can read global numbers, arrays, tuples and dicts, and call plain "
        "functions, math and much of NumPy. Compute anything else in __init__"
    ),
    r"getitem\((Literal)?Tuple|getitem>\).*\n.*\n.*getitem\(Tuple": (
        "A tuple that is indexed by a variable must hold one type, so write 1.0 beside 0.5"
    ),
    r"setitem\((Uni)?Tuple|setitem\(Dict\(": "A tuple or dict cannot change. Use an array",
    r"\bclip\b": "For a single number, write min(max(x, low), high)",
    r"Unknown attribute|No implementation of function|unsupported NumPy function": (
        "Numba lacks that function, or lacks it for those arguments. Write it as a loop over "
        "single numbers, which is as fast"
    ),
    r"operation: unknown operation": "In place of :=, assign on a line of its own",
    r"IMPORT_NAME": "Import at the top of the file",
    r"format spec|f-string": "Give the message as plain text",
}
_OTHERWISE = (
    "Keep to numbers, arrays, tuples, if, for and while, and move anything else to __init__"
)


def refusal(advice: str, loc: Any = None) -> TypingError:
    """An error to raise inside Numba, which reaches the user as it is."""
    return TypingError(f"«{advice}»", loc=loc)


def is_users(filename: str) -> bool:
    if filename.startswith((*_LIBRARIES, _CORE)):
        return False
    return str(Path(filename).parent) != sysconfig.get_path("stdlib")


def place(filename: str, line: int) -> str:
    source = linecache.getline(filename, line).strip()
    return f'  File "{filename}", line {line}' + (f"\n    {source}" if source else "")


def uncompilable(name: str, failures: Sequence[tuple[str, int, Exception]]) -> EnvError:
    """`failures` has the file, line and error of each function that failed, innermost first."""
    filename, line, error = next((x for x in failures if is_users(x[0])), failures[0])
    text = re.sub(r"\x1b\[[\d;]*m", "", str(error))
    where = f"\n{place(filename, line)}" if is_users(filename) else ""
    if ours := _OURS.search(text):
        return EnvError(f"{name} cannot be compiled. {ours[1]}.{where}")
    advice = next((x for pattern, x in _ADVICE.items() if re.search(pattern, text)), _OTHERWISE)
    lines = [x.strip() for x in text.splitlines() if x.strip() and not x.startswith("Failed in")]
    reason = " ".join(lines[: 2 if lines and lines[0].endswith(":") else 1])
    return EnvError(f"{name} cannot be compiled. {advice}.{where}\nNumba says: {reason:.300}")
