import pytest

from deeplab.datasets.class_table import read_class_table
from deeplab.errors import InputError

NAMES = ["road", "traffic light", "café"]
COLORS = [(0, 0, 0), (255, 16, 1), (1, 2, 3)]
PLAIN = {
    "a.txt": "road\ntraffic light\ncafé",
    "b.txt": "\ufeffroad \r\n\r\ntraffic light\r\ncafé\r\n\r\n",
    "c.txt": "road, traffic light, café\n",
    "d.txt": "__ignore__\nroad\ntraffic light\ncafé",
    "e.txt": "0 road\n2 café\n1 traffic light",
    "f.csv": "Pixel Value, Class\n0, road\n1, traffic light\n2, café",
    "g.csv": "My classes;\nID;NAME\n0;road\n;\n1;traffic light\n2;café",
    "h.json": '{"0": "road", "1": "traffic light", "2": "café"}',
    "decomposed.json": '[" road", "traffic  light", "cafe\\u0301"]',
    "i.yaml": "names: [road, traffic light, café]",
}
COLORED = {
    "j.csv": "name,r,g,b\nroad,0,0,0\ntraffic light,255,16,1\ncafé,1,2,3",
    "pandas.csv": ",id,name,r,g,b\n0,0.0,road,0.0,0.0,0.0\n1,1.0,traffic light,255.0,16.0,1.0\n"
    "2,2.0,café,1.0,2.0,3.0",
    "floats.txt": "road 0.0 0.0 0.0\ntraffic light 255.0 16.0 1.0\ncafé 1.0 2.0 3.0",
    "k.txt": "# label:color_rgb\nroad:0,0,0::\ntraffic light:255,16,1::\ncafé:1,2,3::",
    "l.txt": "0 0 0\troad\n255 16 1\ttraffic light\n1 2 3\tcafé",
    "m.txt": "road #000000\ntraffic light #FF1001\ncafé #010203",
    "n.json": '{"road": [0, 0, 0], "traffic light": [255, 16, 1], "café": "#010203"}',
}


@pytest.mark.parametrize("name", PLAIN | COLORED)
def test_each_form_gives_the_same_entries(tmp_path, name):
    (tmp_path / name).write_bytes((PLAIN | COLORED)[name].encode())
    colors = COLORS if name in COLORED else [None] * 3
    assert read_class_table(tmp_path / name).entries == list(
        zip(range(3), NAMES, colors, strict=True)
    )


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"a\nb\na", "a is duplicated"),
        ("caf\u00e9\ncafe\u0301 ".encode(), "is duplicated"),
        ("a\nb".encode("utf-16-le"), "printable text"),
        (b"name,r,g,b\na,0.5,0,0", "not a colour"),
        (b"name,r,g,b\na,-1,0,0", "not a colour"),
        pytest.param(b"a" + b" " * 10**5 + b"b\nc", "over 500 characters", id="long line"),
        (b"\n", "no classes"),
        ("a\nb".encode("utf-16"), "UTF-8"),
        (b"a 0 0 0\nb 300 0 0", "not a colour"),
        (b"a 0 0 0\nb 9 0 0\nc", "lacks the colour"),
        (b"a:0,n/a,0::\nb:9,0,0::", "is not 'name:r,g,b::'"),
        (b"a:0,,0::\nb:9,,1::", "is not 'name:r,g,b::'"),
        (b"id,name\n#DIV/0!,a\n1,b", "not an integer"),
    ],
)
def test_error_names_the_file_and_the_cause(tmp_path, content, cause):
    (tmp_path / "classes.txt").write_bytes(content)
    with pytest.raises(InputError, match=f"classes.txt.*{cause}"):
        read_class_table(tmp_path / "classes.txt")


@pytest.mark.parametrize("name", ["null", '""', '" "', '"\\ud83d"', "[1]"])
@pytest.mark.parametrize("file_name", ["classes.json", "classes.yaml"])
def test_invalid_class_name_is_rejected(tmp_path, file_name, name):
    (tmp_path / file_name).write_text(f'["a", {name}]')
    with pytest.raises(InputError, match=f"{file_name}: a class name must be printable text"):
        read_class_table(tmp_path / file_name)


def test_yaml_names_are_read_as_typed(tmp_path):
    expected = ["on", "off", "No", "1.10", "007", "2027-01-02", "5"]
    (path := tmp_path / "data.yaml").write_text(f"names: [{', '.join(expected)}]")
    assert [entry.name for entry in read_class_table(path).entries] == expected
    path.write_text("names: {0: a, 0: b}")
    with pytest.raises(InputError, match="'0' is set twice"):
        read_class_table(path)


def test_digest_matches_the_value_in_stored_runs(tmp_path):
    (tmp_path / "classes.csv").write_text(COLORED["j.csv"], "utf-8")
    assert (
        read_class_table(tmp_path / "classes.csv").digest
        == "c64f0558734531f46cd08cbc4e420ac13e4f5310"
    )


@pytest.mark.parametrize("text", ["Pixel Value\n0\n1", "id,title\n0,road\n1,car"])
def test_csv_header_without_a_name_column_is_rejected(tmp_path, text):
    (tmp_path / "classes.csv").write_text(text)
    with pytest.raises(InputError, match="no 'name' column"):
        read_class_table(tmp_path / "classes.csv")
