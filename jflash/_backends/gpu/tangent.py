"""What both kinds of kernel for tangents compute.

A prime marks a tangent. With X' for that of the logits, and P for the weights:

    lse' = rowsum(P * X')        O' = (P * (X' - lse')) @ V + P @ V'

lse' is known only at the end of a row. Without it, a sharp softmax would leave O' as the small
difference of two large sums, of which one has rounded operands. So each row keeps a *centre* c, the
weighted mean of its X' so far. With W for the weights before they are normalised, a step does

    c_new  = the mean with this tile             shift = c_new - c
    W'     = W * (X' - c_new)
    U      = U - shift * (W @ V so far) + W' @ V + W @ V'
    moment = moment - shift * (rowsum(W) so far) + rowsum(W')

beside the online softmax, which rescales U and the moment too. The moment is only what rounding
kept from c. At the end, with a sink's part added to the moment,

    lse' = c + moment / total        O' = (U - (lse' - c) * (W @ V)) / total
"""

from typing import NamedTuple

from jflash._problem.problem import Gradients


class Moving(NamedTuple):
    """Which arrays have a tangent. A kernel has no code for the others."""

    queries: bool
    keys: bool
    values: bool
    bias: bool
    slopes: bool
    sinks: bool
    logits: bool

    @classmethod
    def of(cls, tangents: Gradients) -> "Moving":
        names = "query", "key", "value", "bias", "slopes", "sinks"
        moves_logits = bool(tangents.keys() - {"value", "sinks"})
        return cls._make([*(name in tangents for name in names), moves_logits])
