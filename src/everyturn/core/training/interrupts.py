"""Turning signals into exceptions at moments when the learner's state is whole."""

import signal
import threading
from typing import Any, Self


class Interrupts:
    """Ctrl-C, SIGTERM and SIGHUP wait for a block that allows them. A second Ctrl-C does not."""

    def __init__(self, active: bool) -> None:
        self._held = True
        self._active = active and threading.current_thread() is threading.main_thread()
        self._pending: int | None = None
        self._before: dict[int, Any] = {}

    def __enter__(self) -> Self:
        numbers = [signal.SIGINT, signal.SIGTERM]
        if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
            numbers.append(signal.SIGHUP)  # nohup has it ignored
        for number in numbers if self._active else ():
            self._before[number] = signal.signal(number, self._handle)
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        for number, handler in self._before.items():
            signal.signal(number, handler or signal.SIG_DFL)
        if failure is None:
            self._check()

    def allowed(self) -> "_Allowed":
        """For code that leaves the learners alone, and may hang: environments and callbacks."""
        return _Allowed(self)

    def _handle(self, number: int, _: object) -> None:
        repeated, self._pending = self._pending == signal.SIGINT == number, number
        if repeated or not self._held:
            self._check()

    def _check(self) -> None:
        number, self._pending = self._pending, None
        if number is not None:
            raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)


class _Allowed:
    def __init__(self, interrupts: Interrupts) -> None:
        self._interrupts = interrupts

    def __enter__(self) -> None:
        self._interrupts._held = False
        if self._interrupts._pending:
            self._interrupts._held = True
            self._interrupts._check()

    def __exit__(self, *_: object) -> None:
        self._interrupts._held = True
