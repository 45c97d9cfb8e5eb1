"""Chooses the strategy that serves a call, by the cost model of docs/guides/devices.md."""

from jflash._api.call import Call
from jflash._parallel.balance import can_be_halved, is_uneven
from jflash._parallel.moves import Devices
from jflash._parallel.strategies import AllGather, AllToAll, AroundARing, Strategy

#: Of two that cost the same, the earlier serves.
STRATEGIES: dict[str, type[Strategy]] = {x.name: x for x in (AllToAll, AllGather, AroundARing)}
#: Unless it is named, a strategy may hold at most this many bytes past its shard.
MOST_HELD = 2**30


def choose(name: str | None, call: Call, devices: Devices) -> Strategy:
    """Raises if the one that is named cannot serve."""
    if call.symbolic_size or 0 in call.sizes:  # There is no work, and a ring takes such shapes.
        return AroundARing(devices, swaps=False)
    needs_a_swap = is_uneven(call, devices.order)
    swaps = needs_a_swap and can_be_halved(call)
    if name is not None:
        named = STRATEGIES[name](devices, swaps)
        if reason := named.unsupported(call):
            raise ValueError(f"strategy={name!r} cannot serve this call: {reason}")
        return named

    def cost(strategy: Strategy) -> tuple[bool, bool, float]:
        is_too_large = strategy.bytes_past_the_shard(call) > MOST_HELD
        stays_uneven = needs_a_swap and not swaps and not isinstance(strategy, AllToAll)
        return is_too_large, stays_uneven, strategy.bytes_sent(call)

    strategies = (kind(devices, swaps) for kind in STRATEGIES.values())
    return min((x for x in strategies if not x.unsupported(call)), key=cost)
