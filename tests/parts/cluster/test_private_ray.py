"""The Ray that a trainer starts by itself, in a network namespace that has only loopback."""

import json
import os
import subprocess
import sys

import pytest

pytestmark = pytest.mark.xdist_group("ray")
ISOLATED = ["unshare", "--map-root-user", "--net", "sh", "-ec", 'ip link set lo up; exec "$@"', "-"]

# Every Python process of the run loads this. It notes each other host that is asked for, and
# refuses it. It also makes each actor's process start later than placement_timeout allows.
WATCH = """
import os, sys, time

def watch(event, arguments):
    host = arguments[0] if event == "socket.getaddrinfo" else None
    if event in ("socket.connect", "socket.sendto") and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    if host not in (None, "localhost", "127.0.0.1", "::1"):
        with open(os.path.join(os.path.dirname(__file__), "asked"), "a") as file:
            print(host, file=file)
        raise OSError("no other host may be asked")

sys.addaudithook(watch)
if any(each.endswith("default_worker.py") for each in sys.orig_argv[:2]):
    time.sleep(3)
"""
RUN = """
import json, socket
assert [name for _, name in socket.if_nameindex()] == ["lo"]
import ray, psutil, everyturn as et  # Ray reads its settings now, before the trainer can set any

algorithm = et.PPO(rollout_steps=4, epochs=1)
settings = dict(workers=1, learners=2, learner_resources={"CPU": 0.5}, placement_timeout=3)
with et.Trainer("CartPole-v1", algorithm, num_envs=1, **settings) as trainer:
    steps = trainer.train(8)["env_steps"]
    listening = {x.laddr.ip for x in psutil.net_connections("tcp") if x.status == "LISTEN"}
names, counts = map(str.split, open("/proc/net/snmp").readlines()[:2])
unrouted = int(counts[names.index("OutNoRoutes")])  # this counts the attempts of C++ code too
print(json.dumps({"steps": steps, "listening": sorted(listening), "unrouted": unrouted}))
"""


def test_it_stays_on_this_machine_and_waits_for_slow_actors(tmp_path):
    if subprocess.run(["env", *ISOLATED, "true"], capture_output=True).returncode:
        pytest.skip("this needs a network namespace, so that nothing can reach another host")
    (tmp_path / "sitecustomize.py").write_text(WATCH)
    (asked := tmp_path / "asked").touch()
    env = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
    env |= {"HOME": str(tmp_path), "PYTHONPATH": f"{tmp_path}:{env['PYTHONPATH']}"}
    env |= {"GLOO_SOCKET_IFNAME": "eth0"}  # which is meant for clusters

    done = subprocess.run(
        [*ISOLATED, sys.executable, "-c", RUN], env=env, capture_output=True, text=True
    )

    assert asked.read_text() == ""
    assert done.returncode == 0, done.stderr
    seen = json.loads(done.stdout.splitlines()[-1])
    assert (seen["steps"], seen["unrouted"]) == (8, 0)
    assert {each.removeprefix("::ffff:") for each in seen["listening"]} == {"127.0.0.1"}
