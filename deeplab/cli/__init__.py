"""The `deeplab` command: calls the Python API, prints results, and sets the exit status."""

import atexit
import gc
import os
import signal
import sys
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import deeplab
from deeplab.cli.arguments import create_parser
from deeplab.errors import InputError, RunError, Stopped


def run_train(config: str | None = None, set: Sequence[str] = (), **flags: Any) -> None:
    from deeplab.config import Config, validate_settings
    from deeplab.parsing import normalize_key, parse_yaml

    settings = {}
    for assignment in set:
        key, separator, value = assignment.partition("=")
        if not separator:
            raise InputError(f"--set {assignment}: must be KEY=VALUE.")
        if (key := normalize_key(key)) in settings:
            raise InputError(f"--set {key}: is given twice. Keep one.")
        settings[key] = parse_yaml(value, f"--set {assignment}")
    validate_settings(settings, Config, "--set")
    deeplab.train(config, **flags | settings)


def run_eval(report: str | bool = True, **options: Any) -> None:
    from deeplab.cli.console import print_message

    print_message(deeplab.evaluate(report=report, **options).format_table())


# Other commands call the API function of the same name.
HANDLERS: dict[str, Callable[..., object]] = {
    "train": run_train,
    "eval": run_eval,
    "import": lambda **options: deeplab.import_checkpoint(**options),
}


def exit_with_error(message: str, status: int) -> NoReturn:
    from deeplab.cli.console import print_message

    print_message(message, sys.stderr)
    if "TF_CONFIG" in os.environ:
        os._exit(status)  # a normal exit would wait for workers that may have died
    sys.exit(status)


def main(arguments: Sequence[str] | None = None) -> None:
    options = vars(create_parser().parse_args(arguments))
    from deeplab.cli.console import configure_console
    from deeplab.filesystem import PATH_ERRNOS

    configure_console()
    # A container's first process ignores SIGTERM unless it has a handler.
    signal.signal(signal.SIGTERM, lambda signal_number, _: sys.exit(128 + signal_number))
    atexit.register(gc.freeze)  # collecting TensorFlow's objects at exit would take a second
    command = options.pop("command")
    try:
        (HANDLERS.get(command) or getattr(deeplab, command))(**options)
    except InputError as error:
        exit_with_error(f"error: {error}", 2)
    except (RunError, OSError) as error:
        if isinstance(error, OSError) and error.errno in PATH_ERRNOS:
            exit_with_error(f"error: {error.filename}: {error.strerror}. Use another path.", 2)
        exit_with_error(f"failed: {error}", 1)
    except Stopped as stop:
        exit_with_error(str(stop), 128 + stop.signal)
    except KeyboardInterrupt:
        exit_with_error("Interrupted.", 130)
