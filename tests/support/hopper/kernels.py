"""Finds the Hopper kernels in a compiled program."""

import re

BOTH_PASSES = ["backward", "delta", "finish", "forward"]
#: Where the backward kernel or the reduction kernel finishes dQ.
WITHOUT_FINISH = ["backward", "delta", "forward"]
WITH_REDUCTION = [*WITHOUT_FINISH, "reduction"]


def kernels(compiled, without=("spoil",)):
    pattern = r'custom_call_target="mosaic_gpu.*?jflash_([a-z]+)(?:_\d+)?(?:/|_mosaic)'
    calls = re.findall(pattern, compiled.as_text())
    return sorted(x for x in calls if x not in without)
