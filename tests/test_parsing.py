import os

import pytest

from deeplab.errors import InputError
from deeplab.parsing import parse_json, parse_yaml, read_text

ALIAS_BOMB = "a0: &a0 [x, x]\n" + "".join(
    f"a{level + 1}: &a{level + 1} [*a{level}, *a{level}]\n" for level in range(40)
)


def test_read_text_removes_bom_and_normalizes_newlines(tmp_path):
    (tmp_path / "a.txt").write_bytes("\ufeffcafé\r\nb\rc\n".encode())
    assert read_text(tmp_path / "a.txt") == "café\nb\nc\n"


def test_read_text_rejects_a_fifo(tmp_path):
    os.mkfifo(tmp_path / "a.txt")
    with pytest.raises(InputError, match=r"a\.txt: is not a regular file"):
        read_text(tmp_path / "a.txt")


def test_yaml_aliases_are_expanded():
    assert parse_yaml("a: &x [1, 2]\nb: *x", "origin") == {"a": [1, 2], "b": [1, 2]}


INVALID_DOCUMENTS = {
    "deep JSON": (parse_json, "[" * 200_000, "nested too deeply"),
    "long integer": (parse_json, "9" * 5000, "not valid JSON"),
    "deep YAML": (parse_yaml, "- " * 5000, "nested too deeply"),
    "alias bomb": (parse_yaml, ALIAS_BOMB, "over 100,000 values"),
    "recursive alias": (parse_yaml, "&a [*a]", "over 100,000 values"),
    "invalid date": (parse_yaml, "a: 2027-13-45", "month must be"),
    "duplicate key": (parse_yaml, "a-b: 1\nA_b: 2", "'a_b' is set twice"),
}


@pytest.mark.parametrize("name", INVALID_DOCUMENTS)
def test_error_names_the_origin_and_the_cause(name):
    parse, text, cause = INVALID_DOCUMENTS[name]
    with pytest.raises(InputError, match=f"^origin: .*{cause}"):
        parse(text, "origin")
