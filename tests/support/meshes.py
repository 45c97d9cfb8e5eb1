"""Meshes of four devices, and the collectives that a compiled program holds."""

import re

import jax
import numpy as np
from jax.sharding import AxisType, Mesh
from jax.sharding import PartitionSpec as P

BY_BATCH_AND_HEAD = P("data", None, "model")
#: What a shard_map of any function needs for an Explicit axis that it does not name.
OF_A_PARTIAL_MAP = {"all-gather"} if jax.__version_info__ < (0, 11) else set()


def collectives(compiled):
    pattern = r"= .*?\b(all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter)"
    return set(re.findall(pattern + r"(?:-start)?\(", compiled.as_text()))


def mesh_of(kind=AxisType.Auto, shape=(2, 2), devices=None):
    devices = np.reshape(devices or jax.devices("cpu"), shape)
    return Mesh(devices, ("data", "model"), axis_types=(kind, kind))
