"""Writes the generated blocks of docs/settings.md and docs/api.md. Run it with `make reference`.

A block lies between `<!-- settings: CLASS ... -->` or `<!-- api: NAME ... -->` and `<!-- end -->`.
The rest of each page is written by hand.
"""

import ast
import functools
import inspect
import re
from itertools import pairwise
from pathlib import Path
from typing import Any

import everyturn as et
from everyturn.core.collecting.rollout import Rollout
from everyturn.core.settings import Needs
from everyturn.core.training.settings import RunSettings
from everyturn.parts.datasets.parquet import Dataset
from everyturn.parts.evaluation.comparison import Comparison
from everyturn.parts.evaluation.served_mixture import ServedMixture
from everyturn.parts.serving.policy import ServedPolicy

PAGES = [Path(__file__).parents[1] / "docs" / name for name in ("settings.md", "api.md")]
BLOCK = re.compile(r"<!-- (settings|api): (.*?) -->\n.*?<!-- end -->", re.DOTALL)
# Users get these objects from functions. The names of their classes are private.
RETURNED = {
    "policy": ServedPolicy,
    "mixture": ServedMixture,
    "rollout": Rollout,
    "dataset": Dataset,
    "comparison": Comparison,
}


def generated(page: str) -> str:
    """The text of a page, with each block written afresh."""
    shown: set[tuple[Any, ...]] = set()

    def block(match: re.Match[str]) -> str:
        kind, names = match[1], match[2].split()
        text = table(names, shown) if kind == "settings" else "\n\n".join(map(entry, names))
        return f"<!-- {kind}: {match[2]} -->\n\n{text}\n\n<!-- end -->"

    return BLOCK.sub(block, page)


def table(names: list[str], shown: set[tuple[Any, ...]]) -> str:
    """The settings that the named classes share, with a column of defaults for each class.

    A row is left out if an earlier table has `shown` the same for the class or for a base of it.
    """
    kinds = [RunSettings if name == "Trainer" else getattr(et, name) for name in names]
    rows = [["setting", *(names if len(names) > 1 else ["default"]), "meaning"]]
    for name in kinds[0].model_fields:
        if all(name in kind.model_fields for kind in kinds):
            defaults, text = [default(kind, name) for kind in kinds], meaning(kinds[0], name)
            if not any((base, name, defaults[0], text) in shown for base in kinds[0].__mro__):
                rows.append([f"`{name}`", *defaults, text])
                shown |= {(kind, name, default(kind, name), text) for kind in kinds}
    head, *lines = ("| " + " | ".join(x.replace("|", r"\|") for x in row) + " |" for row in rows)
    return "\n".join([head, "|---" * len(rows[0]) + "|", *lines])


def default(kind: Any, name: str) -> str:
    return f"`{literal(kind.model_fields[name].get_default(call_default_factory=True))}`"


def meaning(kind: Any, name: str) -> str:
    switches = [x.switch for x in kind.model_fields[name].metadata if isinstance(x, Needs)]
    limits = [
        f"needs `{x.replace(' or ', '` or `')}`" if x else "cannot be changed" for x in switches
    ]
    return " ".join(attribute_doc(kind, name).split() + [f"This setting {x}." for x in limits])


def entry(name: str) -> str:
    """The heading, signature and docstring of a name such as "View" or "Trainer.train"."""
    first, _, member = name.partition(".")
    found = owner = RETURNED.get(first) or getattr(et, first)
    if member and not hasattr(owner, member):
        return f"### `{name}`\n\n{attribute_doc(owner, member)}"
    if member:
        found = getattr(owner, member)
    if not found.__doc__:
        raise ValueError(f"{name} has no docstring.")
    bare = name in RETURNED or inspect.isabstract(found) or found is et.UsageError
    call = [f"`{name}({arguments(found)})`"] if callable(found) and not bare else []
    return "\n\n".join([f"### `{name}`", *call, inspect.cleandoc(found.__doc__)])


def arguments(found: Any) -> str:
    """The parameters and defaults, without annotations, whose text varies between Pythons."""
    function = found.__init__ if inspect.isclass(found) else found
    if function is object.__init__:
        return ""
    parameters = [
        each.replace(annotation=each.empty)
        for each in inspect.signature(function).parameters.values()
        if each.name != "self" and not (found is et.Trainer and each.kind is each.KEYWORD_ONLY)
    ]
    text = str(inspect.Signature(parameters))[1:-1].replace("'", '"')
    return f"{text}, **settings" if found is et.Trainer else text


def literal(value: object) -> str:
    return repr(value).replace("'", '"')


def attribute_doc(kind: type, name: str) -> str:
    """The string below an attribute, in the nearest class that has one."""
    for base in kind.__mro__:
        if base.__module__.startswith("everyturn.") and name in attribute_docs(base):
            return attribute_docs(base)[name]
    raise ValueError(f"{kind.__name__}.{name} has no docstring.")


@functools.cache
def attribute_docs(kind: type) -> dict[str, str]:
    found = {}
    for pair in pairwise(ast.parse(inspect.getsource(kind)).body[0].body):
        match pair:
            case ast.AnnAssign(ast.Name(name)), ast.Expr(ast.Constant(str(text))):
                found[name] = inspect.cleandoc(text)
    return found


if __name__ == "__main__":
    for path in PAGES:
        path.write_text(generated(path.read_text("utf-8")), "utf-8")
