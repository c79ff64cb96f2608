import os
from pathlib import Path

import pytest
from ebbtide import StorageError
from ebbtide._base import folders
from ebbtide._base.folders import swap_folders


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """A home, a shared folder and a table of mounts, all under tmp_path and on one disk."""
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setattr(folders, "_SHARED_FOLDERS", (str(tmp_path / "shared"),))
    monkeypatch.setattr(folders, "_MOUNTS", tmp_path / "mounts")
    (tmp_path / "mounts").write_text("/dev/sda / ext4 rw 0 0\n")
    return tmp_path


def mount(machine, folder, kind):
    point = str(folder).replace(" ", r"\040")
    with (machine / "mounts").open("a") as table:
        table.write(f"none {point} {kind} rw 0 0\n")


@pytest.mark.parametrize("cache", [None, "", "relative"])
def test_the_default_is_created_in_the_home_cache(machine, monkeypatch, cache):
    if cache is not None:
        monkeypatch.setenv("XDG_CACHE_HOME", cache)
    folder = machine / "home/.cache/ebbtide"
    assert swap_folders(None) == [str(folder)]
    assert folder.stat().st_mode & 0o777 == 0o700


def test_the_default_follows_xdg_until_that_is_in_memory(machine, monkeypatch):
    cache = machine / "my cache"
    monkeypatch.setenv("XDG_CACHE_HOME", str(cache))
    mount(machine, cache, "tmpfs")
    assert swap_folders(None) == [str(machine / "shared")]
    assert not cache.exists()
    mount(machine, cache, "xfs")
    assert swap_folders(None) == [str(cache / "ebbtide")]


def test_a_link_into_memory_is_seen_through(machine):
    (machine / "ram").mkdir()
    (machine / "home").symlink_to(machine / "ram")
    mount(machine, machine / "ram", "ramfs")
    assert swap_folders(None) == [str(machine / "shared")]


def test_memory_serves_when_there_is_no_disk(machine):
    mount(machine, "/", "tmpfs")
    assert swap_folders(None) == [str(machine / "home/.cache/ebbtide")]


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
    assert [entry.name for entry in machine.iterdir()] == ["mounts"]


@pytest.mark.parametrize("path", [3, b"/a", {"/a"}, [None], [["/a"]]])
def test_wrong_types(path):
    with pytest.raises(TypeError, match="a folder or a list of folders"):
        swap_folders(path)


@pytest.mark.parametrize("path", [[], (), "", [""], "a\0b"])
def test_wrong_values(path):
    with pytest.raises(ValueError, match="folder"):
        swap_folders(path)
