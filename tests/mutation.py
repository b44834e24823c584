"""Seeded mutations of a file, for tests that allow only success or InputError."""

import json
import re

JSON_VALUES = [
    *(None, True, False, 0, -1, 1, 5, 255, 256, 60000, 10**9, -(10**9), 10**30, 0.5, 1e8, 1e308),
    *(float("nan"), float("inf"), "", " ", "x", "0", "\ud83d", "\0", "../x", "x" * 300),
    *([], {}, [None], [[]], [0, 0], ["x"], {"x": 1}),
]
TEXT_TOKENS = [
    *(b"", b"0", b"-1", b"0.0", b"1e308", b"nan", b".inf", b"null", b"true", b"9" * 400),
    *(b"2027-13-45", b'"\\ud83d"', b"[]", b"{}", b"&a [*a]", b"!!binary x", b"[" * 3000),
    *(b'"', b",", b":", b"#", b"\n", b"\t", b"\0", b"\xff", "\u00b2".encode()),
]


def list_json_locations(container):
    """Yield (container, key) for every value below `container`."""
    for key in range(len(container)) if isinstance(container, list) else container:
        yield container, key
        if isinstance(container[key], list | dict):
            yield from list_json_locations(container[key])


def mutate_json(content, random):
    """Replace or delete one value, and return the encoded document."""
    root = [content]
    container, key = random.choice(list(list_json_locations(root)))
    if container is not root and random.random() < 0.15:
        del container[key]
    else:
        container[key] = random.choice(JSON_VALUES)
    return json.dumps(root[0]).encode()


def mutate_token(data, random):
    start, end = random.choice([match.span() for match in re.finditer(rb"[\w.]+|\W|$", data)])
    return data[:start] + random.choice(TEXT_TOKENS) + data[end:]


def mutate_bytes(data, random):
    # Half of the mutations hit the first 256 bytes, where binary formats have their header.
    start = random.randint(0, min(len(data), random.choice([256, len(data)])))
    length = random.choice([1, 1, 2, 4, 16])
    head, span, tail = data[:start], data[start : start + length], data[start + length :]
    return random.choice(
        [
            head,
            head + tail,
            head + span * 2 + tail,
            head + random.randbytes(length) + tail,
            head + random.randbytes(length) + tail,
            head + random.choice([b"\0", b"\x7f", b"\xff"]) * length + tail,
        ]
    )


def mutate_file(path, random):
    """Apply one mutation in place: to a JSON value, a text token or a few bytes.

    `random` is a random.Random. The caller restores the file.
    """
    data, mutations = path.read_bytes(), [mutate_bytes]
    try:
        text = data.decode()
        mutations += [mutate_token] * 2
        content = json.loads(text)
        mutations += [lambda _, random: mutate_json(content, random)] * 9
    except ValueError, RecursionError:
        pass
    path.write_bytes(random.choice(mutations)(data, random))
