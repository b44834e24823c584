"""Exceptions that end a command with a message instead of a traceback."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager


class InputError(Exception):
    """The user's input is invalid. The message names the file or key, the cause and the fix."""


class RunError(Exception):
    """The input was valid, but the command failed."""


class Stopped(Exception):
    """A signal ended training early, after a checkpoint was saved."""

    def __init__(self, message: str, signal: int) -> None:
        super().__init__(message)
        self.signal = signal


def format_truncated_list(items: Sequence[object], max_count: int = 5) -> str:
    """Join the first `max_count` items and count the remainder."""
    remainder = f" and {len(items) - max_count} more" if len(items) > max_count else ""
    return ", ".join(map(str, items[:max_count])) + remainder


@contextmanager
def collect_input_error(errors: list[str]) -> Iterator[None]:
    """Append the message of an InputError in the block to `errors`, instead of raising it."""
    try:
        yield
    except InputError as error:
        errors.append(str(error))


def raise_input_errors(errors: Sequence[str], max_count: int = 50) -> None:
    """Raise one InputError that lists all `errors`, if there are any."""
    if len(errors) == 1:
        raise InputError(errors[0])
    if errors:
        lines = [f"{len(errors)} errors:", *errors[:max_count]]
        if len(errors) > max_count:
            lines.append(f"... and {len(errors) - max_count} more")
        raise InputError("\n  ".join(lines))
