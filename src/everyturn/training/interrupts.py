"""Turning Ctrl-C and SIGTERM into exceptions at moments when the learner's state is whole."""

import signal
import threading
from typing import Any, Self


class Interrupts:
    """While `held`, a signal waits for `check`. A second one does not wait."""

    def __init__(self, active: bool) -> None:
        self.held = True
        self._active = active and threading.current_thread() is threading.main_thread()
        self._pending: int | None = None
        self._before: dict[int, Any] = {}

    def __enter__(self) -> Self:
        for number in (signal.SIGINT, signal.SIGTERM) if self._active else ():
            self._before[number] = signal.signal(number, self._handle)
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        for number, handler in self._before.items():
            signal.signal(number, handler or signal.SIG_DFL)
        if failure is None:
            self.check()

    def _handle(self, number: int, _: object) -> None:
        repeated, self._pending = self._pending == signal.SIGINT == number, number
        if repeated or not self.held:
            self.check()

    def check(self) -> None:
        number, self._pending = self._pending, None
        if number is not None:
            raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)
