"""Keeps the Ray of a test or a benchmark on this machine."""

import atexit
import os
import shutil
import sys
import tempfile
from pathlib import Path


def guard_ray():
    """Sets this process and its children up so that Ray joins no cluster and asks no other host.

    HOME becomes a scratch folder, which is returned.
    """
    if "ray" in sys.modules:
        raise RuntimeError("Call guard_ray() first: Ray reads its settings when it is imported.")
    home = Path(tempfile.mkdtemp(prefix="everyturn-home-"))
    atexit.register(shutil.rmtree, home, ignore_errors=True)
    # Without this file, Ray asks cloud metadata addresses where it runs.
    (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    os.environ.pop("RAY_ADDRESS", None)
    os.environ.update(
        HOME=str(home),
        RAY_USAGE_STATS_ENABLED="0",
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",  # binds to 127.0.0.1
        RAY_ENABLE_AUTO_CONNECT="0",  # Ray's own start would join any running cluster
        RAY_worker_niceness="0",  # or workers starve on a busy machine
    )
    return home
