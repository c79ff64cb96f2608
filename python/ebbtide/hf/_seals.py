"""The file that holds the checksums of the weights that the Trainer streamed to a folder."""

import json
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

import safetensors
from transformers.utils import SAFE_WEIGHTS_NAME

from .._base.errors import StorageError
from .._checkpoint.tensor_file import Seal, is_count, parsing

NAME = "model.ebbtide.json"
VERSION = 2


@dataclass
class Seals:
    """In version 1 the one file holds the whole `state_dict`, as it is in the model."""

    version: int = VERSION
    files: list[Seal] = field(default_factory=list)
    #: The names in the `state_dict` of the model that was saved.
    entries: list[str] = field(default_factory=list)


def write(folder: Path, seals: Seals) -> None:
    if seals.files:
        (folder / NAME).write_text(json.dumps(asdict(seals)))
    else:
        (folder / NAME).unlink(missing_ok=True)


def read(folder: Path) -> Seals:
    """Leaves out the files that other code has since removed or replaced."""
    path = folder / NAME
    if not path.is_file():
        return Seals()
    with parsing(path):
        fields = json.loads(path.read_bytes())
        if "version" not in fields:
            return Seals(1, [replace(Seal(**fields), name=SAFE_WEIGHTS_NAME)])
        if not is_count(version := fields["version"]) or version < 2:
            raise ValueError(f"{version!r} is no version")
        if version > VERSION:
            raise StorageError(
                f"'{path}' has format version {version} and needs a newer Ebbtide: this one reads "
                f"up to version {VERSION}"
            )
        files = [Seal(**seal) for seal in fields["files"]]
        ours = [seal for seal in files if not _is_gone_or_replaced(folder / seal.name)]
        return Seals(version, ours, list(fields["entries"]))


def _is_gone_or_replaced(path: Path) -> bool:
    try:
        with safetensors.safe_open(path, "pt") as file:
            return "ebbtide" not in (file.metadata() or {})
    except FileNotFoundError:
        return True
    except safetensors.SafetensorError:
        return False  # the checksums will say what is wrong
