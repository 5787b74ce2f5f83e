import runpy
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[1] / "examples"
PRINTS = {
    "three_in_a_row": "against itself",
    "agents_that_die": "archer_0",
    "merge_repeats": "return",
    "predators_and_prey": "prey: ",
}


@pytest.mark.parametrize("path", sorted(EXAMPLES.glob("*.py")), ids=lambda path: path.stem)
def test_an_example_runs(path, capsys):
    runpy.run_path(str(path))["main"](steps=1200)
    assert PRINTS[path.stem] in capsys.readouterr().out
