"""Environments stepped in subprocesses.

Each worker is a fresh interpreter that reads requests from its standard input. Unlike with
`multiprocessing`, the main script is not run again, and no threads are forked.
"""

import contextlib
import os
import pickle
import select
import subprocess
import sys
import threading
import time
import traceback
import weakref
from collections.abc import Iterable, Sequence
from typing import IO, Any, cast

import cloudpickle

from everyturn.core.envs.adapter import AdapterGroup, MakeAdapter
from everyturn.errors import EnvError, UsageError

MOST_PROCESSES = 512
_GRACE = 3.0  # seconds for a worker to close its environments, before it is killed
_START = f"import sys; sys.path[:] = sys.argv[2:]; import {__name__} as m; m.serve(sys.argv[1])"


class ProcessGroup(AdapterGroup):
    """`count` environments, of which worker w has numbers w, w + `processes`, ...

    A worker that died, or whose answer was interrupted, is replaced at the next call. Its
    environments are then new ones, and need a reset.
    """

    def __init__(self, make_adapter: MakeAdapter, count: int, processes: int) -> None:
        if processes > MOST_PROCESSES:
            raise UsageError(f"processes can be {MOST_PROCESSES} at most, not {processes:,}.")
        try:
            self._maker = cloudpickle.dumps(make_adapter)
        except (pickle.PicklingError, TypeError) as error:
            raise UsageError(
                f"With processes=, the env function is copied to each subprocess, but {error}. "
                "Create that object inside the function."
            ) from error
        self.adapters = []  # they live in the subprocesses
        self.size, self._stride = count, min(processes, count)
        self._workers: dict[int, _Worker] = {}
        self._finalizer = weakref.finalize(self, _stop, self._workers.values())
        try:
            self.agents, self.single_agent = self._launch(range(self._stride))
        except BaseException:
            self.close()
            raise

    def call(self, method: str, arguments: Iterable[tuple[int, Any]]) -> list[Any]:
        if not self._finalizer.alive:
            raise UsageError("The environments have been closed.")
        if broken := [number for number, worker in self._workers.items() if worker.busy]:
            _stop([self._workers[number] for number in broken])
            self._launch(broken)
        shares: dict[int, list[tuple[int, Any]]] = {}
        order = []
        for env, argument in arguments:
            place, number = divmod(env, self._stride)
            shares.setdefault(number, []).append((place, argument))
            order.append(number)
        answers = self._ask({number: (method, share) for number, share in shares.items()})
        results = dict(zip(shares, map(iter, answers), strict=True))
        return [next(results[number]) for number in order]

    def last_infos(self, envs: Any, whole: bool) -> list[Any]:
        return self.call("portable_infos", [(env, whole) for env in envs.tolist()])

    def close(self) -> None:
        self._finalizer()

    def _launch(self, numbers: Sequence[int]) -> Any:
        shares = {number: range(number, self.size, self._stride) for number in numbers}
        for number, envs in shares.items():
            self._workers[number] = _Worker(envs)
        try:
            return self._ask({n: (self._maker, envs) for n, envs in shares.items()})[0]
        except Exception:
            for number in numbers:
                self._workers[number].busy = True
            raise

    def _ask(self, requests: dict[int, Any]) -> list[Any]:
        """Send every request before waiting for any answer, so that the workers run at once."""
        for number, request in requests.items():
            self._workers[number].send(request)
        answers = [self._workers[number].receive() for number in requests]
        for answer in answers:
            if isinstance(answer, BaseException):
                raise answer
        return answers


class _Worker:
    def __init__(self, envs: range) -> None:
        self.envs, self.busy = envs, True
        self.process = subprocess.Popen(
            [sys.executable, "-c", _START, str(os.getpid()), *map(str, sys.path)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={"OMP_NUM_THREADS": "1", **os.environ},
            start_new_session=True,  # out of reach of Ctrl-C: the parent decides when it ends
        )
        self.requests = cast(IO[bytes], self.process.stdin)
        self.answers = cast(IO[bytes], self.process.stdout)

    def send(self, request: Any) -> None:
        self.busy = True
        with contextlib.suppress(BrokenPipeError):  # `receive` reports the death
            self.requests.write(cloudpickle.dumps(request))
            self.requests.flush()

    def receive(self) -> Any:
        try:
            answer = pickle.load(self.answers)
        except (EOFError, pickle.UnpicklingError):
            _stop([self])
            return EnvError(
                f"The subprocess of environments {list(self.envs)!s:.100} died with exit code "
                f"{self.process.returncode}. Try processes=0 to see why."
            )
        self.busy = False
        return answer


def _stop(workers: Iterable[_Worker]) -> None:
    """A worker ends when its pipes close."""
    for worker in workers:
        for pipe in (worker.answers, worker.requests):
            with contextlib.suppress(BrokenPipeError):
                pipe.close()
    deadline = time.monotonic() + _GRACE
    for worker in workers:
        with contextlib.suppress(subprocess.TimeoutExpired):
            worker.process.wait(deadline - time.monotonic())
        worker.process.kill()
        worker.process.wait()


def serve(parent: str) -> None:
    """A worker's life. The first request says what to make, and each later one what to call."""
    requests, answers = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)  # what an environment prints must stay out of the answers
    threading.Thread(target=_die_with, args=[int(parent), requests.fileno()], daemon=True).start()
    group = None
    with contextlib.suppress(EOFError, pickle.UnpicklingError, BrokenPipeError), answers:
        while True:
            request = pickle.load(requests)
            try:
                if group is None:
                    maker, envs = request
                    group = AdapterGroup(list(map(pickle.loads(maker), envs)))
                    answer = _pickled((group.agents, group.single_agent))
                else:
                    method, arguments = request
                    answer = _pickled(group.call(method, arguments))
            except Exception as error:
                answer = _pickled_error(error)
            answers.write(answer)
            answers.flush()
    if group is not None:
        group.close()


def _die_with(parent: int, requests: int) -> None:
    """Ends a worker that is stuck in an environment, where it cannot notice its closed pipes.

    A launcher may stand between it and `parent`, as in a virtual environment on Windows.
    """
    if sys.platform == "win32":
        import _winapi

        handle = _winapi.OpenProcess(_winapi.SYNCHRONIZE, False, parent)
        _winapi.WaitForSingleObject(handle, _winapi.INFINITE)
    else:
        hangup, direct = select.poll(), os.getppid() == parent
        hangup.register(requests, select.POLLHUP)
        # A fork of the parent keeps the pipe open after the parent has died.
        while not hangup.poll(0) and (os.getppid() == parent or not direct):
            time.sleep(0.5)
    time.sleep(_GRACE)
    os._exit(1)


def _pickled(answer: Any) -> bytes:
    try:
        return cloudpickle.dumps(answer)
    except (pickle.PicklingError, TypeError) as error:
        raise EnvError(
            f"An observation or info cannot leave the environment's subprocess: {error}."
        ) from None


def _pickled_error(error: Exception) -> bytes:
    """The error with its traceback as a note; a RuntimeError if its own class cannot travel."""
    note = "In the environment's subprocess:\n" + "".join(traceback.format_exception(error))
    try:
        error = pickle.loads(cloudpickle.dumps(error))
    except Exception:
        error = RuntimeError(f"{type(error).__name__}: {error}")
    error.add_note(note.rstrip())
    return cloudpickle.dumps(error)
