"""Parses text, JSON, XML and YAML files. Any malformed input raises InputError."""

import json
import re
from collections import Counter
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import yaml
from pydantic import TypeAdapter, ValidationError

from deeplab.errors import InputError, raise_input_errors
from deeplab.filesystem import read_bytes

MAX_YAML_CHARACTERS = 1_000_000
MAX_YAML_NODES = 100_000  # counted with aliases expanded


def read_text(path: Path) -> str:
    try:
        return read_bytes(path).decode("utf-8-sig").replace("\r\n", "\n").replace("\r", "\n")
    except UnicodeDecodeError:
        raise InputError(f"{path}: is not UTF-8 text. Save it as UTF-8.") from None


def parse_json(text: str, origin: object) -> Any:
    try:
        return json.loads(text)
    except RecursionError:
        raise InputError(f"{origin}: is not valid JSON: it is nested too deeply.") from None
    except ValueError as error:
        raise InputError(f"{origin}: is not valid JSON: {error}. Restore the file.") from None


def read_json(path: Path) -> Any:
    return parse_json(read_text(path), path)


class SafeTreeBuilder(ElementTree.TreeBuilder):
    def doctype(self, *_: object) -> None:
        """Entities, which can expand exponentially or name other files, need a DOCTYPE."""
        raise ValueError("a DOCTYPE is not allowed")


def read_xml(path: Path) -> ElementTree.Element:
    parser = ElementTree.XMLParser(target=SafeTreeBuilder())
    try:
        return ElementTree.fromstring(read_bytes(path), parser)
    except (ElementTree.ParseError, ValueError, LookupError) as error:
        raise InputError(f"{path}: is not valid XML: {error}. Export the file again.") from None


def validate_content[Content](
    content: Any, schema: TypeAdapter[Content], origin: object
) -> Content:
    try:
        return schema.validate_python(content)
    except ValidationError as error:
        detail = error.errors()[0]
        location, cause = ".".join(map(str, detail["loc"])), detail["msg"]
        raise InputError(
            f"{origin}: {location}: {cause.removeprefix('Value error, ')}. "
            "Correct it, or export the file again."
        ) from None


class NameLoader(yaml.SafeLoader):
    """Keeps names such as `on`, `1.10` and `007` as typed. Only null and integers are converted."""

    def construct_name(self, node: yaml.ScalarNode) -> str | int:
        return int(node.value) if re.fullmatch(r"0|-?[1-9]\d*", node.value) else node.value


for tag in ("bool", "int", "float", "timestamp"):
    NameLoader.add_constructor(f"tag:yaml.org,2002:{tag}", NameLoader.construct_name)


def normalize_key(key: object) -> str:
    return str(key).strip().lower().replace("-", "_")


def check_nodes(root: yaml.Node | None, origin: object) -> None:
    """Aliases let a small document expand exponentially, or contain itself.

    PyYAML silently keeps the last of two equal keys.
    """
    nodes = [root]
    for node in nodes:
        if isinstance(node, yaml.MappingNode):
            nodes += [child for pair in node.value for child in pair]
            keys = [key.value for key, _ in node.value if isinstance(key, yaml.ScalarNode)]
            counts = Counter(map(normalize_key, keys) if node is root else keys)
            raise_input_errors([f"{origin}: '{k}' is set twice." for k in counts if counts[k] > 1])
        elif isinstance(node, yaml.SequenceNode):
            nodes += node.value
        if len(nodes) > MAX_YAML_NODES:
            raise InputError(f"{origin}: expands to over {MAX_YAML_NODES:,} values, the limit.")


def parse_yaml(text: str, origin: object, loader: type[yaml.SafeLoader] = yaml.SafeLoader) -> Any:
    if len(text) > MAX_YAML_CHARACTERS:
        raise InputError(f"{origin}: has over {MAX_YAML_CHARACTERS:,} characters, the YAML limit.")
    try:
        check_nodes(yaml.compose(text), origin)
        content = yaml.load(text, loader)
    except RecursionError:
        raise InputError(f"{origin}: is not valid YAML: it is nested too deeply.") from None
    # PyYAML's constructors raise built-in errors, for example on the date 2027-13-45.
    except (
        yaml.YAMLError,
        ValueError,
        LookupError,
        AttributeError,
        ArithmeticError,
        TypeError,
    ) as error:
        raise InputError(f"{origin}: is not valid YAML: {' '.join(str(error).split())}") from None
    return content
