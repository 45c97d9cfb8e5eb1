"""Runs calls on two CPU devices with a persistent cache, and prints how each fared.

python -m tests.support.cached_process FOLDER
"""

import functools
import json
import sys

import jax
import numpy as np
from jax.sharding import AxisType, Mesh

import jflash

OPTIONS = {
    "plain": {},
    "causal": {"is_causal": True},
    "score_mod": {"score_mod": lambda s, b, n, i, j: jax.nn.relu(s) * b},
}


def sharding(kind):
    return jax.NamedSharding(Mesh(jax.devices(), ("x",), axis_types=(kind,)), jax.P("x"))


def main():
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 2)
    jax.config.update("jax_compilation_cache_dir", sys.argv[1])
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    events, found = [], {}
    jax.monitoring.register_event_listener(lambda event, **_: events.append(event))
    x = np.random.default_rng(0).standard_normal((2, 16, 2, 8), np.float32)
    places = {"one": jax.devices()[1], "explicit": sharding(AxisType.Explicit)}
    for place, where in (places | {"auto": sharding(AxisType.Auto)}).items():
        jax.config.update("jax_remove_custom_partitioning_ptr_from_cache_key", place == "auto")
        for name, options in OPTIONS.items():
            attend, placed = (
                functools.partial(jflash.attention, **options),
                jax.device_put(x, where),
            )
            events.clear()
            out = np.asarray(jax.jit(attend)(placed, placed, placed))
            is_hit = "/jax/compilation_cache/cache_hits" in events
            found.setdefault(place, {})[name] = is_hit, out.ravel().tolist()
    print(json.dumps(found))


if __name__ == "__main__":
    main()
