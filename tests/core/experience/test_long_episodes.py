"""Waiting for whole episodes costs the same for each step, however long they are."""

import everyturn as et
from everyturn.core.experience.log import Log
from tests.toys import QUICK, Crowd, Toy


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


class Waiting(Crowd):
    """After its first action, b waits to the end, and is paid 1 at every step."""

    def step(self, actions):
        obs, _, ends, *rest = super().step(actions)
        return obs if ends["__all__"] else {"a": obs["a"]}, {"b": 1.0}, ends, *rest


def test_cuts_do_not_copy_the_payments_of_a_long_wait_again_and_again():
    runner = et.Runner(lambda: Waiting(length=2000))
    logs = [log for _ in range(500) for log in runner.sample(4).logs]
    tables = {id(log.payments): len(log.payments) for log in logs[100:]}
    assert sum(tables.values()) < 20 * 2000  # a copy for each cut would hold 480,000
    buffer = et.ReplayBuffer(1)
    last = logs[-1].delivering(logs[-1].closed()[logs[-1].agent_id(logs[-1].closed()) == "b"])
    buffer._add([(last, last.closed())])
    found = buffer.sample(1, gamma=0.999, discount_by="env_step")["rewards"].item()
    assert abs(found - (1 - 0.999**2000) / 0.001) < 0.01
