"""Checks the Python API's arguments as strictly as argparse checks the command line's."""

import functools
import inspect
import reprlib
from collections.abc import Callable
from typing import Any

from pydantic import TypeAdapter, ValidationError

from deeplab.errors import InputError


def validate_argument(name: str, value: Any, annotation: Any) -> Any:
    try:
        return TypeAdapter(annotation).validate_python(value)
    except ValidationError as error:
        cause = error.errors()[0]["msg"]
        raise InputError(f"{name}: {cause}, not {reprlib.repr(value)}.") from None


def validate_arguments[**Parameters, Result](
    function: Callable[Parameters, Result],
) -> Callable[Parameters, Result]:
    """Convert each argument to its annotated type, or raise InputError."""

    @functools.wraps(function)
    def wrapper(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        signature = inspect.signature(function)
        try:
            bound = signature.bind(*args, **kwargs)
        except TypeError as error:
            raise InputError(f"{function.__name__}: {error}.") from None
        for name, value in bound.arguments.items():
            annotation = signature.parameters[name].annotation
            bound.arguments[name] = validate_argument(name, value, annotation)
        return function(*bound.args, **bound.kwargs)

    return wrapper
