"""Reads a model in Hugging Face's format, from a folder or by its name on the hub.

Whatever is wrong with a model raises `ValueError`. The hub's libraries are imported on first use.
"""

import dataclasses
import json
import pathlib
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import jax
import numpy as np

T = TypeVar("T")
Source = str | pathlib.Path


class _Absent(ValueError):
    """A model lacks a file."""


def _read(source: Source, name: str, parse: Callable[[str], T]) -> T:
    if pathlib.Path(source).is_dir():
        if not (path := pathlib.Path(source, name)).is_file():
            raise _Absent(f"the folder '{source}' has no {name}")
    else:
        from huggingface_hub import errors, hf_hub_download

        try:
            path = pathlib.Path(hf_hub_download(str(source), name))
        except (OSError, ValueError, errors.EntryNotFoundError, errors.HfHubHTTPError) as error:
            kind = _Absent if isinstance(error, errors.EntryNotFoundError) else ValueError
            raise kind(
                f"'{source}' is no folder, and the hub gave no {name} for it: {error}"
            ) from error
    try:
        return parse(str(path))
    except Exception as error:  # The libraries' errors have no narrower class in common.
        raise ValueError(f"cannot read {path}: {error}") from error


def _json(path: str) -> dict[str, Any]:
    return dict(json.loads(pathlib.Path(path).read_bytes()))


def settings(source: Source, name: str) -> dict[str, Any]:
    """What a JSON file holds, or nothing if the model has no such file."""
    try:
        return _read(source, name, _json)
    except _Absent:
        return {}


def text(source: Source, name: str) -> str | None:
    """What a text file holds, or None if the model has no such file."""
    try:
        return _read(source, name, lambda path: pathlib.Path(path).read_text("utf-8"))
    except _Absent:
        return None


def config(source: Source, fields: type[T], kind: str, fixed: Mapping[str, Any]) -> T:
    """The dataclass `fields`, filled from config.json.

    `fixed` has the settings of which the model implements only the default.
    """
    found = _read(source, "config.json", _json)
    if found.get("model_type") != kind:
        raise ValueError(f"'{source}' has the model_type {found.get('model_type')!r}, not {kind!r}")
    for name, value in fixed.items():
        if found.get(name, value) != value:
            raise ValueError(
                f"'{source}' has {name}={found[name]!r}: only {value!r} is implemented"
            )
    names = [field.name for field in dataclasses.fields(fields)]  # type: ignore[arg-type]
    return fields(**{name: found[name] for name in names if name in found})


def weights(source: Source) -> dict[str, np.ndarray]:
    """From model.safetensors, or from the shards that a large model has in its place."""
    from safetensors.numpy import load_file

    try:
        return _read(source, "model.safetensors", load_file)
    except _Absent:
        if not (shards := settings(source, "model.safetensors.index.json").get("weight_map")):
            raise
    found: dict[str, np.ndarray] = {}
    for shard in sorted(set(shards.values())):
        found |= _read(source, shard, load_file)
    return found


def tokenizer(source: Source) -> Any:
    """An object with `encode(text).ids`, `decode(ids)`, `token_to_id` and `id_to_token`."""
    from tokenizers import Tokenizer

    found: Any = _read(source, "tokenizer.json", Tokenizer.from_file)
    # The file may ask for texts to be cut or padded, as they were when the model was trained.
    # From tokenizers 1.0 on it must be compiled, but transformers installs an earlier release.
    if hasattr(found, "compile"):
        found.truncation = found.padding = None
        return found.compile()
    found.no_truncation()
    found.no_padding()
    return found


def variables(
    source: Source, convert: Callable[[dict[str, np.ndarray]], Any], model: Any, inputs: int = 1
) -> Any:
    """A Flax model's float32 variables. `convert` makes its parameters of the stored weights.

    The model takes `inputs` arrays of tokens.
    """
    stored = weights(source)
    tokens = np.zeros((inputs, 1, 1), np.int32)
    wanted = jax.eval_shape(model.init, jax.random.key(0), *tokens)["params"]

    def checked(path: Any, want: jax.ShapeDtypeStruct, array: np.ndarray) -> jax.Array:
        if array.shape != want.shape:
            raise ValueError(f"{jax.tree_util.keystr(path)} is {array.shape}, not {want.shape}")
        return jax.device_put(array.astype(np.float32, copy=False))

    try:
        return {"params": jax.tree.map_with_path(checked, wanted, convert(stored))}
    except KeyError as error:
        raise ValueError(f"the weights of '{source}' lack {error}") from error
    except ValueError as error:
        raise ValueError(f"the weights of '{source}' do not fit its config: {error}") from error


def attention(heads: int, **layers: Mapping[str, np.ndarray]) -> dict[str, Any]:
    """`MultiHeadAttention`'s parameters, from the `Dense` ones of query, key, value and out."""
    out = layers.pop("out")
    by_head = jax.tree.map(lambda x: x.reshape(*x.shape[:-1], heads, -1), layers)
    kernel = out["kernel"].reshape(heads, -1, out["kernel"].shape[-1])
    return {**by_head, "out": {"kernel": kernel, "bias": out["bias"]}}


def stack(blocks: list[Any]) -> Any:
    """The parameters of `nn.scan`, from those of each block."""
    return jax.tree.map(lambda *arrays: np.stack(arrays), *blocks)
