import os
import re
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from ebbtide import _native
from ebbtide._base.folders import _Medium
from ebbtide._cli import doctor as command
from ebbtide._cli import main
from ebbtide._cpu import allocator

SOUND_DISK = command._Disk("io_uring", "", True, False, 5 << 30, 2.0**30, 2.0**31)
GOMP = "7f00-7f01 r-xp 0 fe:00 12   /site packages/torch/lib/libgomp-a34b3233.so.1\n"


@pytest.fixture
def doctor(capsys):
    def run(*folders):
        status = main(["doctor", "--path", *map(str, folders)])
        return status, "".join(capsys.readouterr())

    return run


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Plays a machine with nothing wrong, but for what the test changes."""

    def play(disk=SOUND_DISK, openmp=True, hook_failure=None, medium=_Medium.DISK, **files):
        sound = {"_HUGE_PAGES": "always [madvise] never", "_MAX_MAP_COUNT": "65530\n"}
        for name, text in (sound | {"_OWN_MAPS": GOMP * 2} | files).items():
            (tmp_path / name).write_text(text)
            monkeypatch.setattr(command, name, tmp_path / name)
        monkeypatch.setattr(_native, "examine_folder", lambda _: disk)
        monkeypatch.setattr(_native, "folder_medium", lambda _: medium)
        monkeypatch.setattr(_native, "kernel_facts", lambda: ("plain", openmp))
        monkeypatch.setattr(allocator, "hook_failure", lambda: hook_failure)

    return play


def test_the_command_examines_the_default_folder():
    with tempfile.TemporaryDirectory(dir="/var/tmp") as cache:
        output = subprocess.check_output(
            [sys.executable, "-m", "ebbtide", "doctor"],
            env=os.environ | {"XDG_CACHE_HOME": cache},
            text=True,
        )
        assert not any(Path(cache, "ebbtide").iterdir())
    assert re.search(rf"folder +{cache}/ebbtide\n +engine +(io_uring|threads \(.+\))\n", output)
    assert re.search(rf"instruction set +{_native.kernel_facts()[0]}\n", output)
    assert re.search(r"writes [1-9][\d.]* .iB/s, reads [1-9][\d.]* .iB/s", output)


def test_a_sound_machine(machine, doctor):
    machine()
    status, output = doctor("/a")
    assert status == 0
    assert output.endswith(
        "5 GiB\n  speed          writes 1 GiB/s, reads 2 GiB/s\n\nAll is well.\n"
    )


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ({"disk": SOUND_DISK._replace(in_memory=True)}, "/a is in memory"),
        ({"disk": SOUND_DISK._replace(direct=False)}, "/a refuses O_DIRECT"),
        ({"medium": _Medium.NETWORK}, "/a is on a network filesystem"),
        ({"_HUGE_PAGES": "always madvise [never]"}, "huge pages are off"),
        ({"_MAX_MAP_COUNT": "4000\n"}, "vm.max_map_count is 4000"),
        ({"openmp": False}, "without OpenMP"),
        ({"_OWN_MAPS": GOMP + "7f02-7f03 r-xp 0 fe:00 13 /usr/lib/libomp.so.5\n"}, "libomp.so.5"),
        ({"hook_failure": "no slot to rebind"}, "no slot to rebind"),
    ],
)
def test_each_fault_is_one_warning(machine, doctor, fault, words):
    machine(**fault)
    status, output = doctor("/a")
    (warning,) = re.findall("warning: .*", output)
    assert words in warning
    assert status == 0
    assert "All is well" not in output


@pytest.mark.parametrize(("refusal", "reason"), [("forbidden", "forbidden"), ("", "O_DIRECT")])
def test_says_why_not_io_uring(machine, doctor, refusal, reason):
    machine(disk=SOUND_DISK._replace(engine="threads", uring_refusal=refusal))
    assert re.search(rf"engine +threads \(.*{reason}\)", doctor("/a")[1])


def test_every_unusable_folder_is_an_error(doctor, tmp_path):
    (tmp_path / "file").touch()
    status, output = doctor(tmp_path / os.fsdecode(b"missing\xff"), tmp_path / "file")
    assert status == 1
    assert re.search(r"error: .*/missing.' does not exist\nerror: .*/file' is not a folder", output)


def test_an_empty_name_is_an_error(doctor):
    assert doctor("") == (1, "ebbtide doctor: '' is not the name of a folder\n")


@pytest.mark.parametrize(
    ("limit_bytes", "folder", "status", "words"),
    [(4096, "/var/tmp", 1, "is full"), (16 << 20, "/dev/shm", 0, "/dev/shm is in memory")],
)
def test_real_folders_with_little_room(doctor, limit_bytes, folder, status, words):
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit_bytes, usual[1]))
    try:
        result = doctor(folder)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)
    assert result[0] == status
    assert words in result[1]
