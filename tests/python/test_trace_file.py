"""Trace files, pictures and `ebbtide plan`.

The stored trace has four points of 1 s, with 300, 900, 100 and 100 MiB unmovable. The last one
updates three pieces of 200 MiB. The disk moves 200 MiB/s, and the budget has a reserve of 10 MiB.
"""

import json
import random
import re
from pathlib import Path
from xml.etree import ElementTree

import pytest
from ebbtide._cli import main
from ebbtide._trace.file import read_trace, write_trace
from ebbtide._trace.picture import write_picture
from ebbtide._trace.trace import Trace

VERSION_1 = Path(__file__).parent / "data" / "trace-v1.json"
SVG = "{http://www.w3.org/2000/svg}"


@pytest.fixture
def data():
    return json.loads(VERSION_1.read_text())["ebbtide"]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "step.json"


def plan(capsys, *arguments):
    """The command's table, as {label: (recorded, predicted)}."""
    assert main(["plan", str(VERSION_1), *arguments]) == 0
    rows = (re.split(r"\s{2,}", line) for line in capsys.readouterr().out.splitlines())
    return {label: tuple(cells) for label, *cells in rows}


def test_a_trace_reads_back_as_it_was_written(data, path):
    write_trace(data, path)
    assert read_trace(path) == read_trace(VERSION_1) == Trace.from_data(data)


def test_a_viewer_finds_phases_stalls_and_counters(data, path):
    write_trace(data, path)
    key, events = next(iter(json.loads(path.read_text()).items()))
    assert key == "traceEvents"
    slices = [(e["name"], e["ts"] / 1e6, e["dur"] / 1e6) for e in events if e["ph"] == "X"]
    assert slices == [
        ("forward", 0, 1),
        ("backward", 1, 4),
        ("update", 5, 3),
        ("stall", 1, 2),
        ("stall", 5, 2),
    ]
    memory, disk = (e["args"] for e in events if e["ph"] == "C" and e["ts"] == 4e6)
    assert (memory["unmovable"], memory["optimizer state"], memory["total"]) == (100, 600, 700)
    assert disk == {"read": 0.21, "write": 0}


def test_an_update_inside_forward_is_one_span(data):
    for point, phase in zip(data["points"], (0, 2, 0, 1), strict=True):
        point[2] = phase
    assert Trace.from_data(data).phase_spans() == [
        ("forward and update", 0, 5e9),
        ("backward", 5e9, 8e9),
    ]


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"", "not an Ebbtide trace"),
        (b"\x89PNG\r\n", "not an Ebbtide trace"),
        (b'{"traceEvents": []}', "not an Ebbtide trace"),
        (VERSION_1.read_bytes()[:-40], "cut short"),
        (b'{"a": "\xff"}', "damaged"),
        (b'{"a":' + b"[" * 100_000, "damaged"),
        (b'{"ebbtide": {}}', "no format version"),
        (b'{"ebbtide": {"version": 2}}', "version 2.*upgrade"),
    ],
    ids=range(8),
)
def test_other_files_are_refused(content, words, path):
    path.write_bytes(content)
    with pytest.raises(ValueError, match=f"step.json .*{words}"):
        read_trace(path)


@pytest.mark.parametrize(
    ("table", "column", "value", "words"),
    [
        ("pieces", 0, 2**70, "row 0 of pieces"),
        ("pieces", 0, 2**63, "piece 0 has an absurd size"),
        ("pieces", 0, -1, "row 0 of pieces"),
        ("pieces", 0, "1", "row 0 of pieces"),
        ("uses", 0, 2**31, "use 0 names piece"),
        ("uses", 0, 2**32, "among the uses is too large"),
        ("points", 2, 3, "unknown phase"),
        ("tiers", 1, float("nan"), "row 0 of tiers"),
        ("samples", 0, 10**10, "runs backward"),
    ],
)
def test_impossible_numbers_are_refused(table, column, value, words, data, path):
    data[table][0][column] = value
    path.write_text(json.dumps({"ebbtide": data}))
    with pytest.raises(ValueError, match=f"step.json is damaged: .*{words}"):
        read_trace(path)


def test_any_damage_gives_a_table_or_a_message(path, capsys):
    chance = random.Random(1)
    statuses = set()
    for _ in range(300):
        content = bytearray(VERSION_1.read_bytes())
        start = chance.randrange(content.index(b'"ebbtide"'), len(content))
        content[start : start + chance.randrange(4)] = chance.choice(
            [b"", b"0", b"9" * 9, b"-", b".5", b"e30", b"],[", b",", b"null"]
        )
        path.write_bytes(content)
        statuses.add(status := main(["plan", str(path)]))
        assert bool(capsys.readouterr().err) == (status == 1)
    assert statuses == {0, 1}


def test_the_recorded_step_is_predicted(capsys):
    table = plan(capsys)
    assert table["step time"] == ("8.000 s", "8.000 s")
    assert table["stalled in backward"][0] == "2.000 s"
    assert table["stalled in update"] == ("2.000 s", "2.000 s")
    assert table["written"] == ("600 MiB", "600 MiB")


@pytest.mark.parametrize(
    ("arguments", "step_time", "written"),
    [
        (["--memory", "1510MiB"], "4.000 s", "0 B"),
        (["--memory", "1509MiB"], "4.000 s", "200 MiB"),
        (["--memory", "1110MiB"], "6.000 s", "400 MiB"),
        (["--disk-speed", "400MiB/s"], "5.000 s", "600 MiB"),
        (["--memory", "910MiB", "--disk-speed", "2GB"], "4.000 s", "600 MiB"),
    ],
)
def test_other_settings_are_predicted(arguments, step_time, written, capsys):
    table = plan(capsys, *arguments)
    assert (table["step time"][1], table["written"][1]) == (step_time, written)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--memory", "909MiB"], "the least budget is --memory 910MiB, which its backward needs"),
        (["--memory", "1,5GB"], "--memory='1,5GB' is ambiguous"),
        (["--disk-speed", "2"], "not a rate"),
        (["--disk-speed", "50%"], "not a rate"),
        (["--disk-speed", "10Gb/s"], "not a rate"),
        (["--disk-speed", "0GB/s"], "less than one byte"),
    ],
)
def test_impossible_settings_are_explained(arguments, words, capsys):
    assert main(["plan", str(VERSION_1), *arguments]) == 1
    assert words in capsys.readouterr().err


def heights(picture):
    """The height of each filled area in each of its columns, in the order drawn."""
    for area in picture.iterfind(f"{SVG}path[@fill]"):
        *tops, floor = map(float, re.findall(r"V([\d.]+)", area.get("d")))
        yield [floor - top for top in tops]


def test_the_picture_draws_what_was_measured(data, path):
    write_picture(data, path)
    picture = ElementTree.parse(path).getroot()
    all_memory, *_, unmovable, disk, reads, stalls = heights(picture)
    assert max(unmovable) == max(all_memory)
    assert unmovable[0] / all_memory[0] == pytest.approx(300 / 900, abs=0.01)
    assert sum(reads) / sum(disk) == pytest.approx(1 / 2, abs=0.01)
    assert sum(stalls) / len(stalls) / max(stalls) == pytest.approx(4 / 8, abs=0.01)
    assert {"budget", "update", "optimizer state", "8 s"} <= set(picture.itertext())


def test_the_picture_keeps_a_peak_thinner_than_a_pixel(data, path):
    data["samples"][1][0] = data["samples"][2][0] - 1
    data["samples"][1][4] = 2000 * 2**20
    write_picture(data, path)
    all_memory = next(heights(ElementTree.parse(path).getroot()))
    assert max(all_memory) / all_memory[0] == pytest.approx(2000 / 900, abs=0.01)


def test_a_step_with_no_time_or_traffic_has_a_picture(data, path):
    data["samples"] = [[0] * 9] * 5
    write_picture(data, path)
    assert {max(area) for area in heights(ElementTree.parse(path).getroot())} == {0}
