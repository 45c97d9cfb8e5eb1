"""Runs a benchmark's case in this process."""

from benchmarks.worker import Measurement, Order


def measured(case, *names, timed=False, **order):
    """The outcomes of these contenders, or of all."""
    order = Order("", case.name, list(names or case.contenders), rounds=1, **order)
    measurement = Measurement(case, order, tell=lambda progress: None)
    measurement.build()
    measurement.check()
    if timed:
        measurement.time()
    return measurement.outcomes


def statuses(case, *names):
    """Each contender's statuses in its passes."""
    found = {}
    for (name, _), outcome in measured(case, *names).items():
        found.setdefault(name, set()).add(outcome["status"])
    return found
