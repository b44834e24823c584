"""The CPUs and memory that this process may use, within any container limits."""

import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

CGROUP_MEMORY_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


@cache
def get_cpu_count() -> int:
    """Unlike os.process_cpu_count, loky also applies cgroup quotas."""
    import loky

    return int(loky.cpu_count())


@cache
def read_cpu_flags() -> frozenset[str]:
    path = Path("/proc/cpuinfo")
    return frozenset(path.read_text().split() if path.exists() else ())


def get_memory_size() -> int:
    """Return the bytes of physical memory, or the cgroup limit if that is lower."""
    limits = [path.read_text().strip() for path in map(Path, CGROUP_MEMORY_LIMITS) if path.exists()]
    physical_size = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGESIZE")
    return min([physical_size, *(int(limit) for limit in limits if limit.isdigit())])


def map_in_threads[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], thread_count: int | None = None
) -> Iterator[Result]:
    """Like `map`, with a bounded read-ahead. Pillow, NumPy and zlib release the GIL."""
    thread_count = thread_count or get_cpu_count()
    with ThreadPoolExecutor(thread_count) as executor:
        yield from executor.map(function, items, buffersize=2 * thread_count)
