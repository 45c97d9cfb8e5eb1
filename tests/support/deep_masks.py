"""A mask that is as deep as jflash allows."""

import operator

from tests.support import with_reference

LEVELS, PARTS, T = 32, 512, 40


def nested(outermost):
    """As deep as can be. Each level decides some scores that none above it does."""
    paired = with_reference.window(2, 0)
    for level in range(LEVELS):
        if (level % 2 == 1) == (outermost is operator.or_):
            paired |= with_reference.prefix(1 + (LEVELS - level) // 2)
        else:
            paired &= with_reference.window(4 + level, None)
    return paired
