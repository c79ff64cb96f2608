import os
from pathlib import Path

import pytest
from ebbtide import Session, StorageError, _native
from ebbtide._base import folders
from ebbtide._base.folders import _Medium, swap_folders


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """A home and a shared folder, under tmp_path. Some names seem to be other media."""
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setattr(folders, "_SHARED_FOLDERS", (str(tmp_path / "shared"),))
    monkeypatch.setattr(_native, "folder_medium", seeming_medium)
    return tmp_path


def seeming_medium(folder):
    media = {"ram": _Medium.MEMORY, "nfs": _Medium.NETWORK, "fuse": _Medium.RELAYED}
    parts = Path(os.fsdecode(folder)).resolve().parts
    return next((media[part] for part in parts if part in media), _Medium.DISK)


@pytest.mark.parametrize("cache", [None, "", "relative"])
def test_the_default_is_created_in_the_home_cache(machine, monkeypatch, cache):
    if cache is not None:
        monkeypatch.setenv("XDG_CACHE_HOME", cache)
    folder = machine / "home/.cache/ebbtide"
    assert swap_folders(None) == [str(folder)]
    assert folder.stat().st_mode & 0o777 == 0o700


def test_the_default_follows_xdg_until_that_is_in_memory(machine, monkeypatch):
    cache = machine / "ram"
    cache.mkdir()
    monkeypatch.setenv("XDG_CACHE_HOME", str(cache / "cache"))
    assert swap_folders(None) == [str(machine / "shared")]
    assert not (cache / "cache").exists()
    monkeypatch.setenv("XDG_CACHE_HOME", str(machine / "my cache"))
    assert swap_folders(None) == [str(machine / "my cache/ebbtide")]


def test_the_system_tells_which_folders_are_in_memory():
    mounts = [line.split() for line in Path("/proc/self/mounts").read_text().splitlines()]
    types = {point: kind for _, point, kind, *_ in mounts}
    if types.get("/dev/shm") != "tmpfs":
        pytest.skip("/dev/shm is no tmpfs")
    assert folders._medium(Path("/dev/shm/not/made/yet")) is _Medium.MEMORY
    assert folders._medium(Path("/proc")) is _Medium.DISK


def test_a_link_into_memory_is_seen_through(machine):
    (machine / "ram").mkdir()
    (machine / "home").symlink_to(machine / "ram")
    assert swap_folders(None) == [str(machine / "shared")]


def test_memory_serves_when_there_is_no_disk(machine, monkeypatch):
    monkeypatch.setattr(_native, "folder_medium", lambda _: _Medium.MEMORY)
    assert swap_folders(None) == [str(machine / "home/.cache/ebbtide")]


@pytest.mark.parametrize(
    ("home", "shared", "chosen"),
    [
        ("nfs", "disk", "shared"),
        ("fuse", "disk", "shared"),
        ("nfs", "fuse", "shared"),
        ("nfs", "ram", "home/.cache/ebbtide"),
    ],
)
def test_the_network_serves_only_before_memory(machine, home, shared, chosen):
    for name, medium in {"home": home, "shared": shared}.items():
        (machine / medium).mkdir()
        (machine / name).symlink_to(machine / medium)
    assert swap_folders(None) == [str(machine / chosen)]


def test_a_session_warns_of_each_folder_on_the_network(machine, disk_folder):
    remote = Path(disk_folder, "nfs")
    remote.mkdir()
    with pytest.warns(RuntimeWarning, match=f"{remote} is on a network") as warned:
        Session("100%", path=[disk_folder, remote]).close()
    assert [each.filename for each in warned if "network" in str(each.message)] == [__file__]


def test_an_unusable_default_is_passed_over(machine):
    (machine / "home").touch()
    assert swap_folders(None) == [str(machine / "shared")]
    (machine / "shared").rmdir()
    (machine / "shared").touch()
    with pytest.raises(StorageError, match=r"tried .*ebbtide, .*shared.*path="):
        swap_folders(None)


def test_a_read_only_cache_is_passed_over(machine, monkeypatch):
    monkeypatch.setattr(os, "access", lambda folder, _: folder.name != "ebbtide")
    assert swap_folders(None) == [str(machine / "shared")]


def test_named_folders_become_absolute_and_are_not_created(machine, monkeypatch):
    monkeypatch.chdir(machine)
    assert swap_folders("~/a") == [str(machine / "home/a")]
    assert swap_folders(Path("b")) == [str(machine / "b")]
    assert swap_folders(("/c", Path("/d"))) == ["/c", "/d"]
    assert list(machine.iterdir()) == []


@pytest.mark.parametrize("path", [3, b"/a", {"/a"}, [None], [["/a"]]])
def test_wrong_types(path):
    with pytest.raises(TypeError, match="a folder or a list of folders"):
        swap_folders(path)


@pytest.mark.parametrize("path", [[], (), "", [""], "a\0b"])
def test_wrong_values(path):
    with pytest.raises(ValueError, match="folder"):
        swap_folders(path)
