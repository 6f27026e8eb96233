"""Requests to stop. Handlers only note them: saving inside one deadlocks while another rank is in backward."""

import signal
import threading
from types import FrameType

# In rising order of urgency. SIGUSR1 is SLURM's warning before the time limit.
STOP_SIGNALS = (signal.SIGUSR1, signal.SIGINT, signal.SIGTERM)


class Interrupted(Exception):
    """The run was saved and stopped before its end."""

    def __init__(self, signum: int) -> None:
        super().__init__(signum)
        self.signal = signal.Signals(signum)


class StopRequests:
    def __init__(self) -> None:
        self.urgency = 0  # 1 + the place in STOP_SIGNALS of the most urgent signal so far
        self._previous: dict[signal.Signals, object] = {}

    def listen(self, *signals: signal.Signals) -> None:
        """Only the main thread can."""
        for signum in signals if threading.current_thread() is threading.main_thread() else ():
            self._previous.setdefault(signum, signal.signal(signum, self._note))

    def close(self) -> None:
        while self._previous:
            signal.signal(*self._previous.popitem())  # type: ignore[arg-type]

    def _note(self, signum: int, _: FrameType | None) -> None:
        if signum == signal.SIGINT:  # a second Ctrl-C does not wait
            signal.signal(signum, signal.default_int_handler)
        self.urgency = max(self.urgency, STOP_SIGNALS.index(signal.Signals(signum)) + 1)
