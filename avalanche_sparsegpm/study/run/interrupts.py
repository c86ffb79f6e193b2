"""Stops a study on Ctrl-C, even if a library suppresses or converts the KeyboardInterrupt."""

import atexit
import gc
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_INTERRUPTED = threading.Event()


def raise_if_interrupted() -> None:
    if _INTERRUPTED.is_set():
        raise KeyboardInterrupt


def _handle_sigint(*_: Any) -> None:
    _INTERRUPTED.set()
    atexit.register(gc.freeze)  # garbage collection of torch's objects would delay the exit by a second
    raise KeyboardInterrupt


@contextmanager
def track_interrupts() -> Iterator[None]:
    in_main_thread = threading.current_thread() is threading.main_thread()
    if not in_main_thread or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield
        return
    signal.signal(signal.SIGINT, _handle_sigint)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            raise_if_interrupted()
        finally:
            _INTERRUPTED.clear()
