"""Terminal output: escaped text, Ctrl-C and a progress indicator."""

import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

PROGRESS_DELAY_SECONDS = 1.0
_PROGRESS_INTERVAL_SECONDS = 0.25


def escape_control_characters(text: str) -> str:
    """Text with its control characters escaped, so that the terminal interprets none."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


@contextmanager
def normalize_interrupts() -> Iterator[None]:
    """After Ctrl-C, raise KeyboardInterrupt, which engines and imports wrap in other errors."""
    if signal.getsignal(signal.SIGINT) is not signal.default_int_handler or (
        threading.current_thread() is not threading.main_thread()
    ):
        yield
        return
    interrupts = []

    def handle_interrupt(*_: object) -> None:
        interrupts.append(True)
        # A second press ends the process at once, in case cleanup is slow.
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        raise KeyboardInterrupt

    signal.signal(signal.SIGINT, handle_interrupt)
    try:
        yield
    except BaseException:
        if interrupts:
            raise KeyboardInterrupt from None
        raise
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)


@contextmanager
def show_progress(stage: str) -> Iterator[None]:
    """After a delay, show the elapsed seconds on standard error, if that is a terminal."""
    if not sys.stderr.isatty():
        yield
        return
    done, start = threading.Event(), time.monotonic()

    def print_progress() -> None:
        line = ""
        while not done.wait(_PROGRESS_INTERVAL_SECONDS if line else PROGRESS_DELAY_SECONDS):
            line = f"{stage}: {time.monotonic() - start:.0f} s"
            print(f"\r{line}", end="", file=sys.stderr, flush=True)
        if line:
            print(f"\r{' ' * len(line)}\r", end="", file=sys.stderr, flush=True)

    thread = threading.Thread(target=print_progress, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
