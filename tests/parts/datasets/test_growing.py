"""Datasets that are appended to, read meanwhile, and joined in lists."""

import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import everyturn as et
from everyturn import toolkit as tk
from everyturn.parts.datasets import parquet
from everyturn.parts.datasets.parquet import DatasetWriter
from everyturn.parts.episodes.records import records_in
from tests.toys import Toy

SAMPLES = Path(__file__).parents[2] / "samples"


def episode(name, steps=2, outputs=None):
    return et.SingleAgentEpisode(
        name, observations=list(range(steps + 1)), actions=[0] * steps, rewards=[1.0] * steps,
        extra_model_outputs=outputs, len_lookback_buffer=0, terminated=True,
    )  # fmt: skip


def ids(path):
    return [each.id_ for each in et.read_dataset(path)]


def files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_appended_episodes_follow_the_earlier_ones_whose_files_stay_as_they_are(tmp_path):
    et.write_dataset([episode("a"), episode("b", 1)], tmp_path, append=True)
    before = files(tmp_path)
    assert len(et.write_dataset([episode("c")], tmp_path, append=True)) == 3
    assert ids(tmp_path) == ["a", "b", "c"]
    assert pd.read_parquet(tmp_path)["episode"].tolist() == [0, 0, 1, 2, 2]
    assert before.items() < files(tmp_path).items()


def test_all_files_get_the_columns_of_every_writing(tmp_path):
    et.write_dataset([episode("a", 1, {"early": [7]})], tmp_path)
    dataset = et.write_dataset([episode("b", 1, {"late": [2]})], tmp_path, append=True)
    found = pd.read_parquet(tmp_path)[["early", "late"]].fillna(-1)
    assert found.to_numpy().tolist() == [[7, -1], [-1, 2]]
    assert [list(each.extra_model_outputs) for each in dataset] == [["early"], ["late"]]


def test_a_failed_append_changes_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(parquet, "ROWS_PER_FILE", 2)
    et.write_dataset([episode("a")], tmp_path)
    before, other = files(tmp_path), next(iter(et.record("CartPole-v1", tmp_path / "x", 1)))
    with pytest.raises(et.UsageError, match="holds episodes of CartPole-v1, so those of Acrobot"):
        et.record("Acrobot-v1", tmp_path / "x", 1, append=True)
    shutil.rmtree(tmp_path / "x")
    with pytest.raises(et.UsageError, match=r"so episodes with .* cannot be added"):
        et.write_dataset([episode("b", 2, {"late": [1, 2]}), other], tmp_path, append=True)
    assert files(tmp_path) == before


def test_flushes_fill_one_file_and_a_reader_keeps_what_it_opened(tmp_path):
    with DatasetWriter(tmp_path, append=True) as writer:
        opened = []
        for name in "abc":
            writer.add(*records_in(episode(name)))
            writer.flush()
            opened.append(et.read_dataset(tmp_path))
    assert [["".join(x.id_ for x in each), len(each)] for each in opened] == [
        ["a", 1], ["ab", 2], ["abc", 3]
    ]  # fmt: skip
    assert list(files(tmp_path)) == ["part-000000.parquet"]


KILLED = """
import os, sys, everyturn as et
from everyturn.parts.datasets import folder, parquet
from everyturn.parts.episodes.records import records_in

(chunk,) = records_in(et.read_dataset(sys.argv[1]))
with parquet.DatasetWriter(sys.argv[1], append=True) as writer:
    writer.add(chunk)
    writer.flush()
    writer.add(chunk)
    folder.sync = lambda draft: (os.truncate(draft, 100), os._exit(9))
    writer.flush()
"""


def test_a_writer_that_dies_within_a_flush_leaves_what_it_had_flushed(tmp_path):
    et.write_dataset([episode("a")], tmp_path)
    assert subprocess.run([sys.executable, "-c", KILLED, tmp_path]).returncode == 9
    assert (ids(tmp_path), len(pd.read_parquet(tmp_path))) == (["a", "a"], 4)
    et.write_dataset([episode("b")], tmp_path, append=True)
    assert ids(tmp_path) == ["a", "a", "b"]
    assert sorted(files(tmp_path)) == [f"part-00000{i}.parquet" for i in range(3)]


def test_a_released_dataset_grows_unless_it_has_the_first_format(tmp_path):
    old, first = (shutil.copytree(SAMPLES / f"dataset-v{v}", tmp_path / str(v)) for v in (2, 1))
    episodes = list(et.read_dataset(old))
    grown = list(et.write_dataset(episodes, old, append=True))
    assert [x.get_return() for x in grown] == [x.get_return() for x in episodes] * 2
    with pytest.raises(et.UsageError, match="format 1, which cannot grow"):
        et.write_dataset(episodes, first, append=True)


def test_a_run_learns_from_a_list_and_tells_equal_ids_apart(tmp_path):
    folders = [et.record(Toy, tmp_path / name, 2) for name in "ab"]
    both = et.read_dataset(folders)
    assert (len(both), both.agent_steps, len({each.id_ for each in both})) == (4, 20, 2)
    assert len({x for (log,) in both._blocks() for x in log.eps_id(log.closed())}) == 4
    with et.Trainer(None, et.BC(), dataset=folders, compile=False) as trainer:
        assert trainer.train(20)["env_steps"] == 20
        trainer.save(tmp_path / "run")
    assert et.Trainer.load(tmp_path / "run").train(20)["env_steps"] == 40
    with pytest.raises(et.UsageError, match="twice"):
        et.read_dataset([tmp_path / "a", tmp_path / "b" / ".." / "a"])


class ReadsProbabilities(et.BC):
    def data(self):
        return tk.Offline(columns=("action_logp",))


def test_a_dataset_says_whether_its_probabilities_were_logged(tmp_path):
    drawn = et.record(Toy, tmp_path / "drawn", 1)
    rule = et.record(Toy, tmp_path / "rule", 1, policy=lambda agent, obs: 0)
    zeros = et.write_dataset(episode("a", 2, {"action_logp": np.zeros(2)}), tmp_path / "zeros")
    both = et.read_dataset([drawn, rule])
    assert [x.has_probabilities for x in (drawn, rule, zeros, both)] == [True, False, False, False]
    with pytest.raises(et.UsageError, match="did not log the probability of every action"):
        et.Trainer(None, ReadsProbabilities(), dataset=both, compile=False).train(1)
