"""Probes and vectors on disk. Nothing here is a pickle.

A probe is a .safetensors file with the float64 tensors `coef` (rows, width) and `intercept` (rows,), in raw
state space. Its header holds the format's version, and a JSON description of what produced it.
"""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

import numpy as np
import safetensors
import safetensors.numpy
from numpy.typing import ArrayLike

from probekit.errors import ProbekitError
from probekit.seeds import digest
from probekit.store.atomic import atomic_path

FORMAT_VERSION = 1
_VERSION_KEY, _DESCRIPTION_KEY = "probekit_probe_version", "description"
_FLOAT_TYPES = {"F64": "<f8", "F32": "<f4", "F16": "<f2"}
# Far above any one vector, and far below a model's weights, which would otherwise be read whole.
_MAX_BYTES = 256 * 2**20


@runtime_checkable
class Extracted(Protocol):
    """What a probe needs of the `States` that `extract` returns."""

    @property
    def pool(self) -> str: ...
    def layer(self, layer: int) -> Any: ...


@dataclass(frozen=True, eq=False, repr=False)
class Probe:
    """A linear read-out of one layer's raw states.

    `classes` is empty for a continuous target. With two classes there is one row of `coef`, and a positive
    score means `classes[1]`. With more, there is a row per class.
    """

    coef: np.ndarray
    intercept: np.ndarray
    layer: int
    classes: tuple[str, ...] = ()
    about: dict[str, Any] = field(default_factory=dict)

    def __repr__(self) -> str:
        target = f"{len(self.classes)} classes" if self.classes else "continuous"
        return f"Probe(layer={self.layer}, width={self.coef.shape[1]}, {target})"

    def score(self, states: ArrayLike | Extracted) -> np.ndarray:
        """Shape (items,), or (items, classes) for more than two classes, from `States` or (items, width)."""
        if isinstance(states, Extracted):
            if (fitted := self.about.get("pool") or states.pool) != states.pool:
                raise ProbekitError(
                    f"This probe was fitted with the pooling {fitted!r}, and these states have "
                    f"{states.pool!r}. To apply it even so, pass states.layer({self.layer})."
                )
            return self.score(states.layer(self.layer))
        rows = np.asarray(states, np.float64)
        if rows.ndim != 2 or rows.shape[1] != self.coef.shape[1]:
            raise ProbekitError(
                f"This probe reads states of shape (items, {self.coef.shape[1]}), but got {rows.shape}."
            )
        scores = rows @ self.coef.T + self.intercept
        return scores[:, 0] if len(self.coef) == 1 else scores

    def predict(self, states: ArrayLike | Extracted) -> np.ndarray:
        """Each item's class name, or its value for a continuous target."""
        scores = self.score(states)
        if not self.classes:
            return scores
        return np.array(self.classes)[(scores > 0).astype(int) if scores.ndim == 1 else scores.argmax(axis=1)]

    def save(self, path: str | Path) -> None:
        description = {"layer": self.layer, "classes": list(self.classes), "about": self.about}
        tensors = {"coef": self.coef, "intercept": self.intercept}
        content = safetensors.numpy.save(
            {name: np.ascontiguousarray(tensor, np.float64) for name, tensor in tensors.items()},
            metadata={_VERSION_KEY: str(FORMAT_VERSION), _DESCRIPTION_KEY: json.dumps(description)},
        )
        with atomic_path(Path(path)) as temporary:
            temporary.write_bytes(content)


def load_probe(path: str | Path) -> Probe:
    """Read a saved probe.

    Args:
        path: a .safetensors file from `Probe.save` or `probekit probe`.

    Returns:
        Probe. Its `score` and `predict` take `States`, or an array (items, width) of the probe's layer.

    Example:
        probekit.load_probe("layer-15.safetensors").predict(probekit.extract(model, ["It rained."]))
    """
    path = _existing(path)
    tensors, header = _read_safetensors(path)
    if _VERSION_KEY not in header:
        raise ProbekitError(f"{path} is not a probe that probekit saved.")
    return _as_probe(path, tensors, header)


def is_probe(path: str | Path) -> bool:
    """Whether a file that `read_vector` takes is a saved probe, and not a bare vector."""
    path = _existing(path)
    return not _is_npy(path) and _VERSION_KEY in _read_safetensors(path)[1]


def text_digest(text: str) -> str:
    """A hash of a training text, which a saved probe keeps in place of the text."""
    return digest(text)[:12]


def read_vector(path: str | Path) -> np.ndarray:
    """One float64 vector, from a .npy file, a .safetensors file with one tensor, or a saved probe."""
    path = _existing(path)
    array = _read_npy(path) if _is_npy(path) else _only_tensor(path)
    if array.size == 0 or array.size != max(array.shape, default=0):
        raise ProbekitError(
            f"{path} holds an array of shape {array.shape}, not one vector. "
            "Save the row that you want (one layer's, or one class's) on its own."
        )
    vector = np.array(array, np.float64).ravel()
    if not np.isfinite(vector).all() or not vector.any():
        raise ProbekitError(f"The vector in {path} is all zeros, or holds NaN or infinity.")
    return vector


def _existing(path: str | Path) -> Path:
    path = Path(path)
    if not path.is_file():
        raise ProbekitError(f"There is no file {path}.")
    if path.stat().st_size > _MAX_BYTES:
        raise ProbekitError(f"{path} is over {_MAX_BYTES // 2**20} MiB: too large to be a probe or a vector.")
    return path


def _is_npy(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(np.lib.format.MAGIC_PREFIX)) == np.lib.format.MAGIC_PREFIX


def _read_npy(path: Path) -> np.ndarray:
    try:
        array = np.load(path, mmap_mode="r", allow_pickle=False)
    except (ValueError, EOFError) as error:
        raise ProbekitError(
            f"{path} is damaged or holds Python objects ({error}). Save a plain array with numpy.save."
        ) from error
    if array.dtype.kind not in "fiu":
        raise ProbekitError(f"{path} holds values of type {array.dtype}, not real numbers.")
    return array


def _only_tensor(path: Path) -> np.ndarray:
    tensors, header = _read_safetensors(path)
    if _VERSION_KEY in header:
        return _as_probe(path, tensors, header).coef
    if len(tensors) != 1:
        raise ProbekitError(
            f"{path} holds {len(tensors)} tensors ({', '.join(sorted(tensors)[:8])}). "
            "Save the one that you want on its own."
        )
    return next(iter(tensors.values()))


def _read_safetensors(path: Path) -> tuple[dict[str, np.ndarray], dict[str, str]]:
    try:
        with safetensors.safe_open(path, framework="numpy") as file:
            header = file.metadata() or {}
        stored = safetensors.deserialize(path.read_bytes())
    except safetensors.SafetensorError as error:
        raise ProbekitError(
            f"{path} is damaged, or is neither a .safetensors nor a .npy file ({error}). Pickles (.pt, .pkl) "
            "are never opened, since they can run code: save the vector with numpy.save."
        ) from error
    return {name: _decode(path, name, tensor) for name, tensor in stored}, header


def _decode(path: Path, name: str, tensor: dict[str, Any]) -> np.ndarray:
    if tensor["dtype"] == "BF16":
        # NumPy has no bfloat16, which is the upper half of a float32.
        values = (np.frombuffer(tensor["data"], "<u2").astype(np.uint32) << 16).view(np.float32)
    elif tensor["dtype"] in _FLOAT_TYPES:
        values = np.frombuffer(tensor["data"], _FLOAT_TYPES[tensor["dtype"]])
    else:
        raise ProbekitError(
            f"The tensor {name!r} in {path} has the type {tensor['dtype']}. Save it as float32."
        )
    return values.reshape(tensor["shape"])


def _as_probe(path: Path, tensors: dict[str, np.ndarray], header: dict[str, str]) -> Probe:
    if header[_VERSION_KEY] != str(FORMAT_VERSION):
        raise ProbekitError(
            f"{path} is a probe of format version {header[_VERSION_KEY]}, and this probekit reads version "
            f"{FORMAT_VERSION}. Upgrade probekit."
        )
    try:
        described = json.loads(header[_DESCRIPTION_KEY])
        classes = tuple(described["classes"])
        probe = Probe(tensors["coef"], tensors["intercept"], described["layer"], classes, described["about"])
    except (KeyError, TypeError, ValueError) as error:
        raise ProbekitError(f"The probe {path} is incomplete ({error!r}). Fit and save it again.") from error
    rows = len(classes) if len(classes) > 2 else 1
    if probe.coef.ndim != 2 or len(probe.coef) != rows or probe.intercept.shape != (rows,):
        raise ProbekitError(f"The tensors in {path} do not fit its classes. Fit and save the probe again.")
    return probe
