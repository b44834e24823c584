"""Runs one case in a separate process, and prints its time and peak memory."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

from cases import call_api

from deeplab.filesystem import remove_path

CASES_SCRIPT = Path(__file__).with_name("cases.py")
TRAIN_FLAGS = ("config", "data", "out")  # train takes its other settings with --set
# Takes the process's start time, and returns metrics from the files that it wrote.
type MetricsReader = Callable[[float], dict]


def measure_command(
    label: str,
    *command: object,
    expected_status: int = 0,
    read_metrics: MetricsReader | None = None,
) -> None:
    """Also print the metrics in the last JSON line of the command's output, if there is one."""
    Path("/proc/self/clear_refs").write_text("5")  # a child inherits its parent's peak memory
    start_time = time.time()
    process = subprocess.Popen(
        list(map(str, command)), stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )
    lines = process.stdout.read().splitlines()
    _, wait_status, usage = os.wait4(process.pid, 0)
    metrics = {"wall_s": time.time() - start_time, "gib": usage.ru_maxrss / 2**20}
    if os.waitstatus_to_exitcode(wait_status) != expected_status:
        sys.exit("\n".join([f"{label} failed:", *lines[-20:]]))
    metrics |= next((json.loads(line) for line in lines[::-1] if line.startswith('{"')), {})
    metrics |= read_metrics(start_time) if read_metrics else {}
    columns = "  ".join(f"{name} {value:.2f}" for name, value in metrics.items())
    print(f"{label:58}", columns, flush=True)


def build_case_command(function: Callable[..., dict], **arguments: object) -> list:
    """`function` must be defined in cases.py."""
    return [sys.executable, CASES_SCRIPT, function.__name__, json.dumps(arguments, default=str)]


def measure_case(label: str, function: Callable[..., dict], **arguments: object) -> None:
    measure_command(f"     {label}", *build_case_command(function, **arguments))


def build_cli_command(function_name: str, arguments: tuple, options: dict) -> list:
    subcommand = {"evaluate": "eval"}.get(function_name, function_name)
    command = [sys.executable, "-m", "deeplab", subcommand, *arguments]
    for key, value in options.items():
        if function_name == "train" and key not in TRAIN_FLAGS:
            command += ["--set", f"{key}={value}"]
        else:
            command += [f"--{key}"] if value is True else [f"--{key}", value]
    return command


def measure_cli_and_api(
    label: str,
    function_name: str,
    *arguments: object,
    setup: Callable[[], object] | None = None,
    expected_status: int = 0,
    read_metrics: MetricsReader | None = None,
    **options: object,
) -> None:
    """Time a command and its API function. Before each, call `setup`, or else remove `out`."""
    commands = {
        "cli": build_cli_command(function_name, arguments, options),
        "api": build_case_command(
            call_api, function_name=function_name, arguments=arguments, options=options
        ),
    }
    for interface, command in commands.items():
        if setup:
            setup()
        elif "out" in options:
            remove_path(options["out"])
        measure_command(
            f"{interface}  {label}",
            *command,
            expected_status=expected_status,
            read_metrics=read_metrics,
        )
