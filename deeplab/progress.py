"""Progress bars, and suppression of native libraries' output."""

import logging
import os
import sys
import tempfile
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from tqdm import tqdm


class ProgressBar(tqdm):  # type: ignore[type-arg]
    _lock = threading.RLock()  # tqdm's default lock starts a multiprocessing helper process


def create_progress_bar(**options: Any) -> ProgressBar:
    """The bar is visible only on a terminal, and only if the `deeplab` logger shows INFO."""
    is_verbose = logging.getLogger("deeplab").isEnabledFor(logging.INFO)
    return ProgressBar(disable=None if is_verbose else True, **options)


def track_progress[Item](items: Iterable[Item], total: int, description: str) -> Iterable[Item]:
    return create_progress_bar(iterable=items, total=total, desc=description, leave=False)


@contextmanager
def suppress_stderr() -> Iterator[None]:
    """Discard standard error unless the block raises. Some C++ messages ignore log levels."""
    if os.environ.get("TF_CPP_MIN_LOG_LEVEL", "3") != "3":
        yield
        return
    sys.stderr.flush()
    with tempfile.TemporaryFile() as buffer, os.fdopen(os.dup(2), "wb") as original:
        os.dup2(buffer.fileno(), 2)
        try:
            yield
        except Exception:
            buffer.seek(0)
            original.write(buffer.read())
            raise
        finally:
            sys.stderr.flush()
            os.dup2(original.fileno(), 2)
