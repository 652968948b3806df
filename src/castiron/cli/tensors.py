"""Reads and writes files of tensors. A file's kind is told by its contents, and nothing is unpickled."""

import io
import os
import tempfile
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
import safetensors.torch
import torch

from castiron.errors import CastironError

_KINDS = ".safetensors, .npz or .npy"


def head_of(path: Path) -> bytes:
    """Enough of a file to tell its kind."""
    if not path.is_file():
        raise CastironError(f"{path} is a folder, not a file." if path.is_dir() else f"There is no file {path}.")
    with path.open("rb") as file:
        head = file.read(64)
    if not head:
        raise CastironError(f"{path} is empty.")
    if head.startswith(b"version https://git-lfs"):
        raise CastironError(f"{path} is only a Git LFS pointer. Fetch the file with: git lfs pull")
    return head


def members_of(path: Path) -> list[str]:
    try:
        with zipfile.ZipFile(path) as archive:
            if min((member.header_offset for member in archive.infolist()), default=0):
                raise zipfile.BadZipFile  # with its own end gone, it is read as an archive that it holds
            return archive.namelist()
    except (zipfile.BadZipFile, NotImplementedError):
        raise CastironError(f"{path} is cut short or damaged: it starts as a zip archive, and isn't one.") from None


def _tensor(array: np.ndarray, where: str) -> torch.Tensor:
    if array.dtype.kind not in "biufc":
        raise CastironError(f"{where} has the dtype {array.dtype}, which is not one of numbers.")
    return torch.from_numpy(np.asarray(array, np.dtype(f"={array.dtype.kind}{array.dtype.itemsize}"), order="C"))


def _read(path: Path) -> Iterator[tuple[str | None, torch.Tensor]]:
    """A tensor that was saved with no name has none."""
    head = head_of(path)
    if head.startswith(b"PK") and head[8:9] != b"{" and not all(name.endswith(".npy") for name in members_of(path)):
        raise CastironError(f"{path} is an archive of other things than arrays. Inputs are {_KINDS} files.")
    if not head.startswith((b"PK", b"\x93NUMPY")) and head[8:9] != b"{":
        raise CastironError(f"{path} is cut short, or is not a {_KINDS} file.")
    try:
        if head.startswith(b"\x93NUMPY"):
            yield None, _tensor(np.load(path), str(path))
        elif head.startswith(b"PK") and head[8:9] != b"{":
            with np.load(path) as arrays:
                for number, name in enumerate(arrays):
                    yield None if name == f"arr_{number}" else name, _tensor(arrays[name], f"{name!r} in {path}")
        else:
            yield from ((name, tensor.clone()) for name, tensor in safetensors.torch.load_file(path).items())
    except CastironError:
        raise
    except Exception as error:  # a damaged file can fail anywhere
        if "allow_pickle" in str(error):
            raise CastironError(f"{path} holds pickled Python objects, which castiron never loads.") from None
        raise CastironError(f"{path} is cut short or damaged: {error}") from None


def read_inputs(words: Sequence[str], names: Sequence[str]) -> list[torch.Tensor]:
    """A tensor for each name. A word is FILE or NAME=FILE, and tensors with no name take the names left, in order."""
    named: dict[str, torch.Tensor] = {}
    unnamed = []
    for word in words:
        label, _, file = word.partition("=") if "=" in word and not os.path.exists(word) else ("", "", word)
        found = list(_read(Path(file)))
        if label and len(found) != 1:
            raise CastironError(f"{file} has {len(found)} tensors, so it can't be the input {label!r}.")
        for key, tensor in found:
            if (name := label or key) is None:
                unnamed.append(tensor)
            elif name not in names:
                raise CastironError(f"The model has no input {name!r} (from {file}). It takes: {', '.join(names)}.")
            elif named.setdefault(name, tensor) is not tensor:
                raise CastironError(f"The input {name!r} is given twice.")
    left = [name for name in names if name not in named]
    if len(unnamed) > len(left):
        given = len(named) + len(unnamed)
        raise CastironError(f"The model takes ({', '.join(names)}), and {given} tensors were given. Outputs go to -o.")
    if missing := left[len(unnamed) :]:
        raise CastironError(f"The input {missing[0]!r} is missing. The model takes: {', '.join(names)}.")
    named |= zip(left, unnamed, strict=True)
    return [named[name] for name in names]


def check_output(path: Path, count: int) -> None:
    if path.suffix not in (".safetensors", ".npz", ".npy"):
        raise CastironError(f"Outputs are written to a {_KINDS} file, and {path} is none of those.")
    if path.is_dir():
        raise CastironError(f"{path} is a folder, so the outputs can't take its place.")
    if path.suffix == ".npy" and count != 1:
        raise CastironError(f"A .npy file holds one tensor, and the model has {count} outputs. Write a .npz.")


def _npy(name: str, tensor: torch.Tensor) -> bytes:
    try:
        array = tensor.numpy()
    except TypeError:
        raise CastironError(
            f"The output {name!r} is {tensor.dtype}, which NumPy lacks. Write a .safetensors."
        ) from None
    np.save(contents := io.BytesIO(), array)
    return contents.getvalue()


def write_outputs(path: Path, tensors: Mapping[str, torch.Tensor]) -> None:
    """The file appears whole or not at all."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".castiron-", dir=path.parent) as aside:
        file = Path(aside, path.name)
        if path.suffix == ".safetensors":
            file.write_bytes(safetensors.torch.save(dict(tensors)))
        elif path.suffix == ".npy":
            file.write_bytes(_npy(*next(iter(tensors.items()))))
        else:
            with zipfile.ZipFile(file, "w") as archive:  # np.savez would take some names for its own arguments
                for name, tensor in tensors.items():
                    archive.writestr(f"{name}.npy", _npy(name, tensor))
        os.replace(file, path)
