"""Prints messages and the library's log records."""

import contextlib
import io
import logging
import os
import sys
from typing import TextIO

from deeplab.progress import ProgressBar


def print_message(message: str, stream: TextIO | None = None) -> None:
    """Print above any progress bar. A closed pipe or terminal must not end the command."""
    stream = stream or sys.stdout
    try:
        ProgressBar.write(message, stream)
        stream.flush()
    except OSError:
        # Python flushes the stream again at exit, and would then fail with status 120.
        with contextlib.suppress(OSError):
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


class ConsoleHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        print_message(
            ("Warning: " if record.levelno >= logging.WARNING else "") + record.getMessage()
        )


def configure_console() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # for names on an ASCII console
    logger = logging.getLogger("deeplab")
    logger.handlers, logger.propagate = [ConsoleHandler()], False
    logger.setLevel(logging.INFO)
