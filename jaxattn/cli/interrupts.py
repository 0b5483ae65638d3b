"""Ending a command promptly on Ctrl-C.

Python hears a signal only between the steps of its main thread, and waits for its other threads
before it exits, while XLA compiles and runs for many seconds in one step. So a thread listens for
the signal itself. It gives the command a moment to unwind, and then ends the process.
"""

import contextlib
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import NoReturn

from jaxattn.tables import staging

STATUS = 130
_SECONDS_TO_UNWIND = 0.7
_SECONDS_TO_FINISH_WRITING = 10
_SHOW_CURSOR = "\x1b[?25h"

_heard = threading.Event()
_ending = threading.Lock()
_duties = contextlib.ExitStack()
_advice: list[str] = []


@contextlib.contextmanager
def advising(advice: str) -> Iterator[None]:
    """Say this as well, if Ctrl-C comes within the block."""
    _advice.append(advice)
    try:
        yield
    finally:
        if not _heard.is_set():
            _advice.remove(advice)


@contextlib.contextmanager
def followed_by(duty: Callable[[], None]) -> Iterator[None]:
    """Call `duty` once after the block, even if Ctrl-C ends the process within it."""
    with contextlib.ExitStack() as once:
        once.callback(duty)
        _duties.push(once)
        yield


def _end() -> NoReturn:
    with _ending, staging.paused(_SECONDS_TO_FINISH_WRITING):
        try:
            _duties.close()
            # A progress bar may have hidden the cursor, and may hold `sys.stderr`.
            fresh_line = f"{_SHOW_CURSOR}\n" if os.isatty(2) else ""
            message = " ".join(["Stopped by Ctrl-C.", *_advice])
            os.write(2, f"{fresh_line}{message}\n".encode())
        finally:
            os._exit(STATUS)


def _listen(signals: socket.socket) -> None:
    with signals:
        while number := signals.recv(1):
            if number[0] == signal.SIGINT:
                _heard.set()
                time.sleep(_SECONDS_TO_UNWIND)
                _end()


def _unwind(*_: object) -> None:
    _heard.set()
    # A second Ctrl-C must not cut short the return of old files.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    # Where the interruption lands in a finaliser, Python would print it and go on.
    sys.unraisablehook = lambda _: None
    raise KeyboardInterrupt


@contextlib.contextmanager
def ending_promptly() -> Iterator[None]:
    """Within the block, Ctrl-C ends the process with a message, and no file half written."""
    signals, wakeup = socket.socketpair()
    wakeup.setblocking(False)
    usual_wakeup = signal.set_wakeup_fd(wakeup.fileno())
    usual_handler = signal.getsignal(signal.SIGINT)
    threading.Thread(target=_listen, args=[signals], daemon=True).start()
    try:
        # A shell starts background jobs deaf to Ctrl-C.
        if usual_handler is not signal.SIG_IGN:
            signal.signal(signal.SIGINT, _unwind)
        yield
    finally:
        # Whatever was raised: an import, for one, turns the interruption into another error.
        if _heard.is_set():
            with contextlib.suppress(OSError):
                sys.stdout.flush()
            _end()
        signal.signal(signal.SIGINT, usual_handler)
        signal.set_wakeup_fd(usual_wakeup)
        wakeup.close()
