"""Masks that are evaluated score by score before the kernels' schedules are made."""

import abc

from jflash._masks import Mask
from jflash._problem.visibility import Tokens
from jflash._schedule.conditions import Condition, Grid


class Evaluated(Mask):
    """A table that stands for some parts of a user's mask."""

    @abc.abstractmethod
    def condition(
        self, rows: Tokens, columns: Tokens, rows_are_keys: bool, grid: Grid
    ) -> Condition:
        """The tests that one kernel runs for it. The arguments are those of a `Translator`."""
