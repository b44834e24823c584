"""Path resolution, guarded reads, and writes that never leave or destroy a file."""

import errno
import os
import secrets
import shutil
import stat
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import platformdirs

from deeplab.errors import InputError, RunError, format_truncated_list

PARTIAL_PREFIX = ".partial-"
# These errors mean that the user chose an unusable path. Others, such as ENOSPC, are failures.
PATH_ERRNOS = (
    *(errno.EACCES, errno.EPERM, errno.EROFS, errno.EEXIST),
    *(errno.ENOTDIR, errno.EISDIR, errno.ENAMETOOLONG, errno.ELOOP),
)


def resolve_path(path: str | Path) -> Path:
    """Return the absolute path without `~` or symlinks, so that equal files compare equal."""
    try:
        resolved = (path := Path(os.path.expanduser(path))).resolve()
        # A link to a blob, as in Hugging Face's cache, keeps the suffix that gives its format.
        is_blob = resolved.suffix != path.suffix and resolved.is_file()
        return path.parent.resolve() / path.name if is_blob else resolved
    except ValueError as error:
        raise InputError(f"{str(path)!r}: is not a valid path ({error}).") from None


def get_resource_directory(name: str) -> Path:
    """Locate configs/ or data/: inside the package in a wheel, next to it in a checkout."""
    package = Path(__file__).parent
    return package / name if (package / name).is_dir() else package.parent / name


def get_cache_directory() -> Path:
    return resolve_path(platformdirs.user_cache_path("deeplab"))


def read_bytes(path: Path, size: int = -1) -> bytes:
    """Read a regular file, or its first `size` bytes. A FIFO or a device could block forever."""
    try:
        if not stat.S_ISREG(path.stat().st_mode):
            raise InputError(f"{path}: is not a regular file. Replace or remove it.")
        with path.open("rb") as file:
            return file.read(size)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}. Check the path.") from None


@contextmanager
def translate_write_errors(path: Path) -> Iterator[None]:
    """Name `path` in any OSError. The error of a failed write() carries no file name."""
    try:
        yield
    except OSError as error:
        message = f"{path}: cannot be written ({error.strerror or error})."
        if error.errno in PATH_ERRNOS:
            raise InputError(f"{message} Use another path.") from None
        raise RunError(message) from None


def create_directory(path: Path) -> None:
    with translate_write_errors(path):
        path.mkdir(parents=True, exist_ok=True)


def remove_path(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    elif os.path.lexists(path):
        path.unlink()


def check_replaceable(paths: Iterable[Path], is_own_output: Callable[[Path], bool]) -> None:
    """Raise unless each path is absent, an empty file, or a file that the same command wrote."""
    conflicts = [
        path
        for path in paths
        if os.path.lexists(path)
        and not (path.is_file() and (not path.stat().st_size or is_own_output(path)))
    ]
    if conflicts:
        raise InputError(
            f"{format_truncated_list(conflicts)}: was not written by this command, which does not "
            "overwrite it. Move it, or use another output path."
        )


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path for a file or directory, and rename it to `path` on success."""
    create_directory(path.parent)
    partial_path = path.with_name(PARTIAL_PREFIX + secrets.token_hex(6))
    with translate_write_errors(path):
        try:
            yield partial_path
            if partial_path.is_file():
                with partial_path.open("rb+") as file:
                    os.fsync(file.fileno())
            elif path.is_dir():
                remove_path(path)
            partial_path.replace(path)
        finally:
            remove_path(partial_path)


def write_text(path: Path, text: str) -> None:
    with write_atomically(path) as partial_path:
        partial_path.write_text(text, encoding="utf-8", errors="backslashreplace")
