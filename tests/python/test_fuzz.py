"""Every parser, on inputs that are nearly right. `FUZZ_RUNS=20000 pytest` looks for longer."""

import copy
import json
import math
import os
import random
from pathlib import Path

import ebbtide
import pytest
import torch
from checkpoint_helpers import is_same, snapshot, trained
from ebbtide import _cli, _native
from ebbtide._base.sizes import parse_size
from ebbtide._checkpoint.folder import MANIFEST
from hypothesis import example, given, settings
from hypothesis import strategies as st

RUNS = int(os.environ.get("FUZZ_RUNS", "300"))
NUMBERS = [0, 1, -1, 2, 2**31, 2**32, 2**40, 2**59, 2**62 - 1, 2**63, 2**64 - 1, 10**400]
NUMBERS += [0.5, 1.0, 1e-320, 1e308, math.inf, math.nan, True]
ODDITIES = [*NUMBERS, None, "", "F64", "\0\ud800", [], {}, [[]], [2**40, 2**20], {"tuple": []}]


def places(node):
    for key in node if isinstance(node, dict) else range(len(node)):
        yield node, key
        if isinstance(node[key], dict | list):
            yield from places(node[key])


def mutated(document, seeded):
    """With one to three values removed, repeated, nudged, or replaced by odd ones or others."""
    document = copy.deepcopy(document)
    for _ in range(seeded.choice([1, 1, 2, 3])):
        if not (found := list(places(document))):
            break
        (parent, key), (other, other_key) = seeded.choices(found, k=2)
        move = seeded.randrange(6)
        if move == 0:
            del parent[key]
        elif move == 1 and isinstance(parent, list):
            parent.insert(key, copy.deepcopy(parent[key]))
        elif move == 2:
            parent[key] = copy.deepcopy(other[other_key])
        elif move in (3, 4) and type(parent[key]) is int:
            parent[key] = seeded.choice([parent[key] + 1, seeded.choice(NUMBERS)])
        else:
            parent[key] = copy.deepcopy(seeded.choice(ODDITIES))
    return document


@settings(max_examples=RUNS, derandomize=True, database=None, deadline=None)
@given(
    st.text()
    | st.lists(st.sampled_from([*"0159.,_e+-% kMİb", "GiB", "9" * 30, "e999"])).map("".join)
    | st.floats()
    | st.integers()
)
@example(10**5000)
def test_a_size_is_a_count_of_bytes_or_is_refused_by_name(value):
    try:
        size = parse_size(value, name="memory")
    except ValueError as error:
        assert str(error).startswith("memory=")  # noqa: PT017
    else:
        assert type(size) is int
        assert 0 < size < 2**63


def test_a_trace_gives_a_table_or_a_message(tmp_path, capsys):
    sound = json.loads((Path(__file__).parent / "data" / "trace-v1.json").read_text())["ebbtide"]
    seeded, statuses = random.Random(0), []
    for run in range(RUNS):
        path = tmp_path / f"{run}.json"
        path.write_text(json.dumps({"ebbtide": mutated(sound, seeded)}))
        statuses.append(_cli.main(["plan", str(path)]))
        printed = capsys.readouterr()
        assert printed.err.startswith("ebbtide plan: ") if statuses[-1] else printed.out, path
        path.unlink()
    assert set(statuses) == {0, 1}


class Checkpoint:
    """A sound checkpoint, taken apart so that it can be written again with fitting checksums."""

    def __init__(self, folder, ranks):
        model, optimizer = trained(0)
        model.notes["sparse"] = torch.eye(2).to_sparse()
        ebbtide.save(folder, model, optimizer)
        self.folder, self.ranks = folder, ranks
        self.manifest = json.loads((folder / MANIFEST).read_text())
        self.headers, self.data = {}, {}
        for part, seal in self.manifest["files"].items():
            content = (folder / seal["name"]).read_bytes()
            header = self.headers[part] = json.loads(content[8 : seal["header_bytes"]])
            self.data[part] = content[seal["header_bytes"] :]
            tree = header["__metadata__"]["ebbtide"] = json.loads(header["__metadata__"]["ebbtide"])
            for parent, key in list(places(tree)) if ranks > 1 else ():
                if key == "tensor":
                    shape = header[parent[key][0]]["shape"]
                    parent["shard"] = [*parent.pop(key), list(shape), [0] * len(shape)]

    def write(self, change_manifest=lambda same: same, **headers):
        manifest = copy.deepcopy(self.manifest)
        for part, seal in manifest["files"].items():
            seal.update(self._write_file(seal["name"], headers.get(part, self.headers[part]), part))
        if self.ranks > 1:
            ranks = {"ranks": list(range(self.ranks))}
            files = {part: [seal | ranks] for part, seal in manifest["files"].items()}
            manifest |= {"world_size": self.ranks, "files": files}
        (self.folder / MANIFEST).unlink()
        (self.folder / MANIFEST).write_text(json.dumps(change_manifest(manifest)))

    def _write_file(self, name, header, part):
        metadata = header.get("__metadata__")
        if isinstance(metadata, dict) and "ebbtide" in metadata:
            header = header | {"__metadata__": {"ebbtide": json.dumps(metadata["ebbtide"])}}
        text = json.dumps(header).encode()
        start = torch.tensor(list(len(text).to_bytes(8, "little") + text), dtype=torch.uint8)
        (self.folder / name).unlink()
        (self.folder / name).write_bytes(start.numpy().tobytes() + self.data[part])
        size_bytes = len(start) + len(self.data[part])
        stream = _native.stream_start(os.fsencode(self.folder / name), size_bytes, False)
        _native.stream_move(stream, start.data_ptr(), len(start), False)
        checksum = _native.stream_take_crc32c(stream)
        _native.stream_close(stream, False)
        return {"header_bytes": len(start), "header_crc32c": checksum}


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("part", ["manifest", "model", "optimizer"])
def test_a_checkpoint_loads_or_is_refused_by_name(tmp_path, part, ranks):
    checkpoint, owners = Checkpoint(tmp_path, ranks), trained(1)
    seeded, findings, refusals = random.Random(0), {}, 0
    checkpoint.write()
    ebbtide.load(tmp_path, *owners)
    before = snapshot(*owners)
    for run in range(RUNS // 3):
        if part == "manifest":
            checkpoint.write(lambda manifest: mutated(manifest, seeded))
        else:
            checkpoint.write(**{part: mutated(checkpoint.headers[part], seeded)})
        try:
            ebbtide.load(tmp_path, *owners)
        except Exception as error:
            refusals += 1
            named = isinstance(error, ebbtide.StorageError | ValueError)
            if not (named and str(tmp_path) in str(error)):
                findings.setdefault(repr(error)[:70], run)
            elif is_same(snapshot(*owners), before):
                continue
            else:  # what only the data, or PyTorch, could show
                with pytest.raises(ebbtide.Error, match="only partly loaded"):
                    owners[1].step()
        owners = trained(1)
        before = snapshot(*owners)
    assert findings == {}
    assert refusals > RUNS // 12


@pytest.mark.parametrize(
    ("part", "old", "new"),
    [
        ("model", "[2, 2], true]", "[2, 0], true]"),
        ("model", "[2, 2], true]", "null, true]"),
        ("optimizer", '["step", ', '["stop", '),
    ],
    ids=["sparse indices outside", "sparse with no shape", "state with no step"],
)
def test_what_fuzzing_has_found_is_named(tmp_path, part, old, new):
    checkpoint = Checkpoint(tmp_path, ranks=1)
    header = json.dumps(checkpoint.headers[part])
    assert old in header
    checkpoint.write(**{part: json.loads(header.replace(old, new))})
    with pytest.raises(ebbtide.StorageError, match="is damaged"):
        ebbtide.load(tmp_path, *trained(1))
