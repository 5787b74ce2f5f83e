"""Configs, `--set` and `--env-arg` mean what was typed, or a message names the cause."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from everyturn import UsageError
from everyturn.parts.cli.config import read_config, with_pairs

TINY = "--steps", 8, "--set", "hidden=4", "--set", "epochs=1"


def env_argument(text):
    return with_pairs({}, [f"env_args.x={text}"])["env_args"]["x"]


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(
    ("text", "meant"),
    [
        *((text, False) for text in ("false", "False", "FALSE")),
        *((text, True) for text in ("true", "True", "TRUE")),
        *((text, None) for text in ("None", "NONE", "null", "NULL")),
        ("[TRUE, false, None]", [True, False, None]),
        ("{'a': null}", {"a": None}),
        ("{a = 1}", {"a": 1}),
        ("1_000", 1000),
        ("1e3", 1000.0),
        (".5", 0.5),
        ("(4, 4)", (4, 4)),
        ('"FALSE"', "FALSE"),
        ("'no'", "no"),
        ("normal", "normal"),
        ("4x4", "4x4"),
        ("2025-01-31", "2025-01-31"),
        ("it\u2019s", "it\u2019s"),
        (r"maps\test\new.txt", r"maps\test\new.txt"),
        (r'"SF\nFG"', "SF\nFG"),
        pytest.param("." * 200, "." * 200, id="dots"),
        pytest.param(f'"{"[a." * 200}"', "[a." * 200, id="brackets in a string"),
        pytest.param("-" * 9000 + "1", "-" * 9000 + "1", id="signs"),
    ],
)
def test_an_argument_is_read_as_it_was_meant(text, meant):
    assert repr(env_argument(text)) == repr(meant)


@pytest.mark.parametrize(
    "text", ["no", "Off", "YES", "none", "[1, 2", "{[1]}", "\u22121", "9,81", "1,500"]
)
def test_an_argument_in_doubt_is_refused_unless_it_is_quoted(text):
    with pytest.raises(UsageError, match=r"env_args.x=.* could be meant in two ways"):
        env_argument(text)
    assert env_argument(f"'{text}'") == text


def test_false_in_capitals_reaches_the_environment(cli):
    pairs = "--env-arg", "is_slippery=FALSE", "--set", "max_grad_norm=none"
    cli("train", "FrozenLake-v1", *pairs, "--set", "normalize_obs=no", "--out", "run", *TINY)
    run = json.loads(Path("run/settings.json").read_text())
    assert run["settings"]["env_args"] == {"is_slippery": False}
    assert (run["algorithm"]["max_grad_norm"], run["algorithm"]["normalize_obs"]) == (None, False)


@pytest.mark.parametrize("key", ["out", "dataset", "start_from", "eval_opponent", "env"])
@pytest.mark.parametrize("name", ["1.10", "1e3", "1,000", "true", r"C:\temp\new", r"runs\101"])
def test_a_name_stays_as_it_was_typed(key, name):
    assert with_pairs({}, [f"{key}={name}"]) == with_pairs({}, [f"{key}='{name}'"]) == {key: name}


def test_names_in_tables_stay_as_they_were_typed():
    pairs = ["assign.a=1", r'policies.1.frozen="runs\101"', "env_args.out=1", "dataset=None"]
    assert with_pairs({}, pairs) == {
        "assign": {"a": "1"},
        "policies": {"1": {"frozen": r"runs\101"}},
        "env_args": {"out": 1},
        "dataset": None,
    }


@pytest.mark.parametrize(
    ("pair", "message"),
    [
        ("hidden=1,000", "comma in a number"),
        ("lr=0,001", "comma in a number"),
        ("env_args.max_episode_steps=1,024", "comma in a number"),
        ("out=\u201cruns/a\u201d", "straight quotes"),
        ("env_args.modes=[\u2018a\u2019]", "straight quotes"),
        (r'out="runs\test\new"', "forward slashes"),
        ("env_args.=1", "KEY=VALUE"),
    ],
)
def test_a_mistyped_pair_is_refused(cli, pair, message):
    assert message in cli("train", "CartPole-v1", "--set", pair, *TINY, fails=True)
    assert not list(Path().iterdir())


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (r'out = "runs\test\new"', "out has a control character"),
        (r'start_from = "runs\best"', "forward slashes"),
        (r'policies.old.frozen = "runs\first"', "policies.old.frozen has"),
        (r'dataset = "C:\Users\me"', "forward slashes"),
        ("out = \u201cruns\u201d", "straight quotes"),
        ("normalize_obs = True", "lower case"),
        ("max_grad_norm = None", "--set KEY=None"),
        ("steps = 1,000", "numbers as 1000"),
        ("seed =\u00a01", "non-breaking"),
        ("algo = dqn", "between quotes"),
        pytest.param(f"seed = {'9' * 5000}", "not valid TOML", id="digits"),
    ],
)
def test_a_mistyped_config_is_refused(cli, line, message):
    Path("my.toml").write_text(f"env = 'CartPole-v1'\n{line}\n", "utf-8")
    assert message in cli("train", "--config", "my.toml", *TINY, fails=True)
    assert list(Path().iterdir()) == [Path("my.toml")]


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("table", ["env_args", "eval_env_args"])
def test_false_in_quotes_is_refused(table, newline, tmp_path):
    (tmp_path / "my.toml").write_text(f'[{table}]\nslippery = "False"\n', newline=newline)
    with pytest.raises(UsageError, match="slippery is the text 'False'"):
        read_config(str(tmp_path / "my.toml"))


def nested(levels):
    """Lines of TOML, each of which puts a number `levels` deep."""
    inner = levels - 2
    return [
        f"env_args{'.a' * (levels - 1)}=1",
        f"env_args.a={'[' * inner}1{']' * inner}",
        f"env_args.a={'{a=' * inner}1{'}' * inner}",
        f"env_args.a={{a{'.a' * (inner - 1)}=1}}",
    ]


@pytest.mark.parametrize("form", range(4))
def test_nesting_ends_at_its_limit(form, tmp_path):
    path, allowed, refused = tmp_path / "deep.toml", nested(32)[form], nested(33)[form]
    path.write_text(f"# {'[' * 40}\n{allowed}")
    assert read_config(str(path)) == with_pairs({}, [allowed])
    path.write_text(refused)
    for read in (lambda: read_config(str(path)), lambda: with_pairs({}, [refused])):
        with pytest.raises(UsageError, match="more than 32 levels"):
            read()


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the cap on memory")
def test_very_deep_nesting_is_refused_under_a_cap_on_memory_and_time(tmp_path):
    lines = [*nested(1000), *nested(200_000), f"[a{'.a' * 400_000}]", "a" + ".'a'" * 200_000]
    for number, line in enumerate(lines):
        (tmp_path / f"{number}.toml").write_text(line)
    code = """
import pathlib, resource
resource.setrlimit(resource.RLIMIT_AS, (2**29, 2**29))
resource.setrlimit(resource.RLIMIT_CPU, (30, 30))
from everyturn import UsageError
from everyturn.parts.cli.config import read_config, with_pairs
for path in pathlib.Path().glob("*.toml"):
    line = path.read_text()
    pair = line if "=" in line else f"a={{{line}=1}}"
    for read in (lambda: read_config(str(path)), lambda: with_pairs({}, [pair])):
        try:
            read()
        except UsageError as error:
            print(error)
"""
    done = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True)
    assert done.stdout.count(b"more than 32 levels") == 2 * len(lines), done.stderr


def test_a_name_in_quotes_is_one_key_whatever_it_holds():
    pairs = 'policies."v1.2".frozen=1.10', "assign.'a=b.*' = v1.2", "assign.it's=x=y"
    assert with_pairs({}, pairs) == {
        "policies": {"v1.2": {"frozen": "1.10"}},
        "assign": {"a=b.*": "v1.2", "it's": "x=y"},
    }
