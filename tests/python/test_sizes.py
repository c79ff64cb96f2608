import os

import pytest
from ebbtide import _native
from ebbtide._base.sizes import format_size, parse_size
from hypothesis import given, settings
from hypothesis import strategies as st

MACHINE_BYTES = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
SLURM = "SLURM_STEP_TASKS_PER_NODE"


@pytest.mark.parametrize(
    ("value", "size_bytes"),
    [
        ("2GiB", 2**31),
        ("1.5 gb", 1_500_000_000),
        ("512M", 2**29),
        ("4Gi", 2**32),
        (" .5 KiB\n", 512),
        ("1e9", 10**9),
        ("1.1GB", 1_100_000_000),
        ("4096 bytes", 4096),
        (4096, 4096),
        (1e9, 10**9),
        (0.8 * 2**30, 858_993_459),
    ],
)
def test_sizes_as_people_type_them(value, size_bytes):
    assert parse_size(value, name="memory") == size_bytes


@pytest.mark.parametrize(
    ("value", "words"),
    [
        ("1,5GB", "ambiguous"),
        ("", "not a size"),
        ("GiB", "not a size"),
        ("1 2GB", "not a size"),
        ("1e999999999", "not a size"),
        ("2 gigs", "unknown unit"),
        ("-1GiB", "negative"),
        ("0", "less than one byte"),
        (0.8, "add a unit"),
        ("1.5", "add a unit"),
        ("101%", "at most"),
        ("1e30", "more than any machine"),
        (float("nan"), "not finite"),
    ],
)
def test_a_bad_size_names_the_option_the_value_and_the_fix(value, words):
    with pytest.raises(ValueError, match=words) as caught:
        parse_size(value, name="memory")
    assert str(caught.value).startswith(f"memory={value!r} ")


@pytest.mark.parametrize("value", [True, None, b"1G", [1]])
def test_other_types_are_refused(value):
    with pytest.raises(TypeError, match="memory must be"):
        parse_size(value, name="memory")


def test_zero_can_be_allowed():
    assert parse_size("0 MiB", name="offload", allow_zero=True) == 0


def test_the_limit_is_no_more_than_the_machine_has():
    assert 0 < parse_size("100%", name="memory") <= MACHINE_BYTES


@pytest.mark.parametrize(
    ("variables", "rank_count"),
    [
        ({"LOCAL_WORLD_SIZE": ""}, 1),
        ({"LOCAL_WORLD_SIZE": "4"}, 4),
        ({"LOCAL_SIZE": "4"}, 4),
        ({"OMPI_COMM_WORLD_LOCAL_SIZE": "4"}, 4),
        ({"MPI_LOCALNRANKS": "4"}, 4),
        ({SLURM: "4(x2),2,8", "SLURM_NODEID": "1"}, 4),
        ({SLURM: "4(x2),2,8", "SLURM_NODEID": "2"}, 2),
        ({SLURM: "4(x2),8,2", "SLURM_NODEID": "4"}, 8),
        ({SLURM: "4(x2),8,2"}, 8),
        ({SLURM: "1(x2)", "SLURM_NODEID": "0", "LOCAL_WORLD_SIZE": "4"}, 4),
        ({"SLURM_TASKS_PER_NODE": "4"}, 1),  # a batch script, which is one process
    ],
)
def test_a_percentage_is_shared_among_the_ranks_of_a_machine(variables, rank_count, monkeypatch):
    monkeypatch.setattr(_native, "memory_limit", lambda rank_count: 10_000 // rank_count)
    monkeypatch.setattr(os, "environ", variables)
    assert parse_size("80%", name="memory") == 8000 // rank_count
    assert parse_size("8kB", name="memory") == 8000
    assert parse_size("80%", name="device_memory", whole_bytes=500) == 400


def test_ranks_together_get_no_more_than_the_machine_has():
    assert 0 < _native.memory_limit(1000) <= MACHINE_BYTES // 1000


@pytest.mark.parametrize("name", ["LOCAL_WORLD_SIZE", "LOCAL_SIZE", SLURM])
@pytest.mark.parametrize("ranks", ["0", "-2", "two", "4(x", "4,"])
def test_a_bad_count_of_ranks_is_named(name, ranks, monkeypatch):
    monkeypatch.setattr(os, "environ", {name: ranks})
    with pytest.raises(ValueError, match=f"memory='80%' cannot be shared among {name}="):
        parse_size("80%", name="memory")


@pytest.mark.parametrize(
    ("size_bytes", "text"),
    [(0, "0 B"), (1023, "1023 B"), (768 << 20, "768 MiB"), (1500 << 20, "1.46 GiB")],
)
def test_formatted_sizes(size_bytes, text):
    assert format_size(size_bytes) == text


@settings(derandomize=True, database=None, deadline=None)
@given(st.integers(1, 2**59))
def test_a_formatted_size_parses_back(size_bytes):
    assert parse_size(format_size(size_bytes), name="size") == pytest.approx(size_bytes, rel=0.006)
