import ast
import runpy
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[1] / "examples"
PRINTS = {
    "agents_that_die": "archer_0",
    "auxiliary_loss": "reward_error",
    "discrete_sac": "wins against random",
    "merge_repeats": "return",
    "novelty_bonus": "CuriousPPO return",
    "predators_and_prey": "prey: ",
    "shared_trunk": "wins against random",
    "td3": "return",
    "three_in_a_row": "against itself",
    "two_against_two": "against the scripted team",
}


@pytest.mark.parametrize("path", sorted(EXAMPLES.glob("*.py")), ids=lambda path: path.stem)
def test_an_example_runs(path, capsys):
    runpy.run_path(str(path))["main"](steps=1200)
    assert PRINTS[path.stem] in capsys.readouterr().out


@pytest.mark.parametrize("path", sorted(EXAMPLES.glob("*.py")), ids=lambda path: path.stem)
def test_an_example_uses_public_names_alone(path):
    nodes = list(ast.walk(ast.parse(path.read_text())))
    modules = {each.module for each in nodes if isinstance(each, ast.ImportFrom)}
    modules |= {x.name for each in nodes if isinstance(each, ast.Import) for x in each.names}
    assert {name for name in modules if name.startswith("everyturn.")} <= {"everyturn.toolkit"}
    names = {each.attr for each in nodes if isinstance(each, ast.Attribute)}
    assert [name for name in names if name.startswith("_") and not name.endswith("__")] == []
