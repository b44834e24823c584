import os

import pytest

from deeplab import system
from tests.support import start_process, wait_for_exit

ONE_CPU_QUOTA = """
import builtins, io, os
open_file, exists, path = builtins.open, os.path.exists, "/sys/fs/cgroup/cpu.max"
builtins.open = lambda p, *a, **k: io.StringIO("100000 100000") if p == path else open_file(p, *a, **k)
os.path.exists = lambda p: p == path or exists(p)
from deeplab.system import get_cpu_count
import deeplab.tf_compat
print(get_cpu_count(), os.environ["TF_NUM_INTRAOP_THREADS"])
"""  # noqa: E501


@pytest.mark.skipif(os.process_cpu_count() < 2, reason="a quota of one CPU would change nothing")
def test_cpu_quota_limits_threads():
    assert wait_for_exit(start_process("-c", ONE_CPU_QUOTA)) == "1 1\n"


def test_memory_size_follows_the_cgroup_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(system, "CGROUP_MEMORY_LIMITS", [tmp_path / "memory.max"])
    (tmp_path / "memory.max").write_text("max\n")
    assert system.get_memory_size() > 2**29
    (tmp_path / "memory.max").write_text("1048576\n")
    assert system.get_memory_size() == 2**20
