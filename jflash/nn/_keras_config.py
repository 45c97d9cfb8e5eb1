"""jflash's options in the configuration of a saved Keras model, which is JSON.

No pickle is stored, so such a model opens in Keras's safe mode.
"""

import dataclasses
from typing import Any, Self

from jax import lax

from jflash import _masks
from jflash.nn._keras_import import keras

_KINDS = {
    kind.__name__: kind
    for kind in (
        _masks.Blocks,
        _masks.Booleans,
        _masks.Causal,
        _masks.Complement,
        _masks.Intersection,
        _masks.Neighborhood,
        _masks.Prefix,
        _masks.Segments,
        _masks.Selected,
        _masks.StoredBlocks,
        _masks.Tree,
        _masks.Union,
        _masks.Window,
    )
}


@keras.saving.register_keras_serializable("jflash", "Option")
@dataclasses.dataclass(frozen=True, eq=False)
class Savable:
    """Lends Keras's protocol for saving to an option that lacks it."""

    option: Any

    def get_config(self) -> dict[str, Any]:
        return {"option": to_config(self.option)}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        return cls(from_config(config["option"]))


def to_config(option: Any) -> Any:
    if isinstance(option, _masks.Mask):
        if _KINDS.get(kind := type(option).__name__) is not type(option):
            raise TypeError(
                f"a Keras configuration cannot hold the function in the mask {option}. Pass that "
                "mask in the `call` of a layer of your own, or save only the weights"
            )
        return {"kind": kind, "fields": {name: to_config(x) for name, x in vars(option).items()}}
    if isinstance(option, keras.Variable):  # Its values are saved with the weights.
        fields = {"shape": list(option.shape), "dtype": option.dtype, "name": option.name}
        config = {"kind": "Variable", "fields": fields | {"trainable": option.trainable}}
        # Keras loads each object with one id once, so layers go on sharing their variable.
        return {"kind": "shared", "fields": {"id": id(option), "option": config}}
    if isinstance(option, tuple):
        return {"kind": "tuple", "fields": {"items": to_config(list(option))}}
    if isinstance(option, list):
        return [to_config(x) for x in option]
    if isinstance(option, lax.Precision):
        return option.name.lower()
    if isinstance(option, lax.DotAlgorithmPreset):
        return option.name
    return keras.saving.serialize_keras_object(option)


def from_config(config: Any) -> Any:
    match config:
        case {"kind": "Variable", "fields": fields}:
            return keras.Variable("zeros", **fields)
        case {"kind": "shared", "fields": {"id": identity, "option": option}}:
            kind = {"class_name": "Savable", "registered_name": "jflash>Option"}
            savable = {**kind, "config": {"option": option}, "shared_object_id": identity}
            return keras.saving.deserialize_keras_object(savable).option
        case {"kind": "tuple", "fields": {"items": items}}:
            return tuple(from_config(items))
        case {"kind": kind, "fields": fields}:
            return _KINDS[kind](**{name: from_config(x) for name, x in fields.items()})
        case list():
            return [from_config(x) for x in config]
    return keras.saving.deserialize_keras_object(config)
