"""Waiting for whole episodes costs the same for each step, however long they are."""

import everyturn as et
from everyturn.experience.log import Log
from tests.toys import QUICK, Toy


class Patient(et.PPO):
    def data(self):
        return super().data().replace(whole_episodes=True)


def test_a_round_does_not_read_the_steps_that_wait(monkeypatch):
    reads, closed = [], Log.closed
    monkeypatch.setattr(Log, "closed", lambda log: reads.append(1) or closed(log))
    trainer, counts = et.Trainer(lambda: Toy(length=999), Patient(**QUICK), num_envs=1), []
    for _ in range(40):
        reads.clear()
        trainer.train(16)
        counts.append(len(reads))
    assert counts[-1] == counts[1]
