"""Each suite's part of the performance page."""

import statistics
from collections.abc import Callable, Sequence

from benchmarks.case import Pass
from benchmarks.report import figures, tables
from benchmarks.report.figures import group
from benchmarks.report.tables import (
    TITLES,
    Column,
    Measure,
    best_peer_column,
    by_case,
    lead_column,
    number,
    options_column,
    ratios,
    shape_column,
    share,
    summary,
    time_columns,
)
from benchmarks.results import Record, Run

#: From so many bytes on, a call is long enough to be held against the copy bandwidth.
_LARGE_CACHE = 256e6


def of_run(run: Run) -> str:
    """Where it was measured, its tables, and what went wrong."""
    section = _SECTIONS.get(run["suite"], _times)
    blocks = [_caption(run), *section(run), "\n".join(tables.faults(run["records"]))]
    return "\n\n".join(filter(None, blocks))


def _caption(run: Run) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in run["versions"].items())
    rounds = f"{run['rounds']} round{'s' * (run['rounds'] > 1)}"
    text = f"Measured on {run['hardware']} in {rounds}, with {versions}."
    if len(run["records"]) < run["cases"]:
        text += f" Only {len(run['records'])} of the suite's {run['cases']} cases ran."
    if rate := figures.matmul_rate(run):
        text += f" The matmul rate was {number(rate, 1e12)} TFLOP/s."
    if rate := figures.copy_rate(run):
        text += f" The copy bandwidth was {number(rate, 1e12)} TB/s."
    return text


def _titled(title: str, table: str) -> str:
    return f"{title}\n\n{table}" if table else ""


def _milliseconds(
    title: str, heading: str, records: Sequence[Record], *first: Column, last: Column | None = None
) -> str:
    """Every contender's time, and jflash's speed over the peers'."""
    columns = [*first, *time_columns(records)]
    if figures.contenders(records, "peer"):
        columns.append(best_peer_column(records))
    if last:
        columns.append(last)
    return _titled(f"{title}, in milliseconds:", by_case(heading, records, columns))


def _times(run: Run) -> list[str]:
    """For a suite that needs no tables of its own."""
    return [_milliseconds("Times", "Case", run["records"], shape_column())]


def _rates(run: Run) -> list[str]:
    records = group(run)
    matmul = figures.matmul_rate(run)

    def of_matmul(which: Pass) -> Column:
        return "Of the matmul rate", lambda x: share(figures.flop_rate(x, "jflash", which), matmul)

    blocks = [summary(records)]
    for which in figures.passes(records):
        columns = tables.rate_columns(records, which)
        columns += [best_peer_column(records, which), of_matmul(which)]
        blocks.append(_titled(f"{TITLES[which]}, in TFLOP/s:", by_case("Case", records, columns)))
    return blocks


def _dense(run: Run) -> list[str]:
    records = group(run, "backward")
    columns = [*tables.rate_columns(records, "backward"), best_peer_column(records)]
    alone = _titled("The backward pass alone, in TFLOP/s:", by_case("Case", records, columns))
    return [*_rates(run), alone, summary(records)]


def _drawn(run: Run) -> list[str]:
    records = run["records"]
    small = [x for x in records if figures.seconds(x, "jflash", "forward", on_device=True)]
    lead = best_peer_column(small, on_device=True)
    return [
        summary(records),
        _milliseconds("A layer", "Shape", records),
        _titled("The smallest shapes, by device time:", by_case("Shape", small, [lead])),
    ]


def _models(run: Run) -> list[str]:
    return [by_case("Case", group(run), [shape_column(), options_column()]), *_rates(run)]


def _triton_over_xla(heading: str, records: Sequence[Record]) -> str:
    gains = {TITLES[x]: _time_over("XLA", "Triton", x) for x in figures.passes(records)}
    return _titled("Triton's speed over the XLA back end:", ratios(heading, records, gains, min))


def _wide(run: Run) -> list[str]:
    return [*_rates(run), _triton_over_xla("Case", group(run))]


def _one_call(record: Record) -> str:
    """The contender that makes a single call. A case of one layer has only jflash itself."""
    return "one call" if "one call" in record["contenders"] else "jflash"


def _decoding(run: Run) -> list[str]:
    records = group(run)
    peers = figures.contenders(records, "peer")

    def alone(record: Record) -> float | None:
        return figures.seconds(record, _one_call(record), "forward", on_device=True)

    def of_copy(record: Record) -> str:
        return share(figures.ratio(record["bytes"], alone(record)), figures.copy_rate(run))

    def of_matmul(record: Record) -> str:
        return share(figures.flop_rate(record, "jflash", "forward"), figures.matmul_rate(run))

    wall_clock = [*time_columns(records, 1e-6, ("jflash", "peer")), best_peer_column(records)]
    on_device: list[Column] = [
        ("MB read", lambda record: number(record["bytes"], 1e6)),
        best_peer_column(records, on_device=True),
        ("One call, µs", lambda record: number(alone(record), 1e-6)),
        ("Of the copy bandwidth", of_copy),
        ("Of the matmul rate", of_matmul),
    ]
    heading = "Queries x heads, batch, cache"
    mean = tables.mean_lead(records, peers, "forward", on_device=True)
    return [
        summary(records),
        _titled("A layer, in microseconds by wall clock:", by_case(heading, records, wall_clock)),
        _titled(
            f"By device time, jflash's speed over the fastest peer is {mean}:",
            by_case(heading, records, on_device),
        ),
    ]


def _microseconds(heading: str, records: Sequence[Record]) -> str:
    columns = [*time_columns(records, 1e-6), best_peer_column(records)]
    return _titled("A layer, in microseconds:", by_case(heading, records, columns))


def _time_over(name: str, other: str, which: Pass = "forward") -> Measure:
    return lambda x: figures.ratio(*(figures.seconds(x, each, which) for each in (name, other)))


def _of_copy(run: Run, name: str, on_device: bool = False) -> Measure:
    return lambda x: figures.ratio(figures.byte_rate(x, name, on_device), figures.copy_rate(run))


def _cost_of_invariance(heading: str, records: Sequence[Record]) -> str:
    cost = {"Batch invariant": _time_over("batch invariant", "jflash")}
    return _titled("Time over the default's:", ratios(heading, records, cost, max))


def _paged(run: Run) -> list[str]:
    records = group(run)
    large = [record for record in records if record["bytes"] >= _LARGE_CACHE]

    def alone(record: Record) -> float | None:
        return _of_copy(run, _one_call(record), on_device=True)(record)

    shares = {
        "Hopper": _of_copy(run, "jflash"),
        "Hopper, one call by device time": alone,
        "Triton": _of_copy(run, "Triton"),
    }
    return [
        summary(records),
        _microseconds("Batch x length", records),
        _titled(
            "The share of the copy bandwidth, from 256 MB on:",
            ratios("Batch x length", large, shares, min, "{:.0%}"),
        ),
        _cost_of_invariance("Batch x length", records),
    ]


def _fp8(run: Run) -> list[str]:
    records = group(run)
    gains = {
        "fp8": _time_over("bf16", "jflash"),
        "fp8 with token scales": _time_over("bf16", "token scales"),
        "int8": _time_over("bf16", "int8"),
    }
    shares = {"fp8": _of_copy(run, "jflash")}
    return [
        summary(records),
        _microseconds("Batch x length", records),
        _titled("Speed over bf16:", ratios("Batch x length", records, gains, min)),
        _titled(
            "The share of the copy bandwidth:",
            ratios("Batch x length", records, shares, min, "{:.0%}"),
        ),
    ]


def _mixed(run: Run) -> list[str]:
    records = group(run)
    return [
        summary(records),
        _microseconds("Chunks + decoding", records),
        _cost_of_invariance("Chunks + decoding", records),
    ]


def _prefill(run: Run) -> list[str]:
    records = group(run)
    costs = {
        "Paged over unpaged": _time_over("jflash", "unpaged"),
        "Batch invariant over the default": _time_over("batch invariant", "jflash"),
        "The same, unpaged": _time_over("unpaged, batch invariant", "unpaged"),
    }
    return [
        summary(records),
        _microseconds("Batch x length", records),
        _titled("Ratios of times:", ratios("Batch x length", records, costs, max)),
    ]


def _mla(run: Run) -> list[str]:
    records = group(run)
    heading = "Queries x heads, batch x length"

    def of_copy(name: str) -> Column:
        return name, lambda x: share(figures.byte_rate(x, name), figures.copy_rate(run))

    rates = tables.rate_columns(records, "forward")
    shares = [of_copy(name) for name, _ in rates]
    return [
        summary(records),
        _microseconds(heading, records),
        _titled("In TFLOP/s:", by_case(heading, records, rates)),
        _titled("The share of the copy bandwidth:", by_case(heading, records, shares)),
        _triton_over_xla(heading, records),
    ]


def _masks(run: Run) -> list[str]:
    records = group(run, "set", "more")
    columns = [shape_column(), *time_columns(records, roles=("jflash", "peer"))]
    columns.append(best_peer_column(records))
    ways = [
        [record["name"], name, lead_column(name, [name], figures.passes(records))[1](record)]
        for record in records
        for name in figures.contenders([record], "variant")
    ]
    video = group(run, "video")
    gain = _speed_over("no mask", video)
    return [
        _titled("On the first five masks:", summary(group(run, "set"))),
        _titled("A layer, in milliseconds:", by_case("Mask", records, columns)),
        _titled(
            "The same masks used in other ways, as multiples of those times:",
            tables.table(["Mask", "Way", "Time"], ways),
        ),
        _milliseconds("Video", "Mask", video, shape_column(), options_column(), last=gain),
    ]


def _speed_over(name: str, records: Sequence[Record]) -> Column:
    return lead_column(f"Speed over {name}", [name], figures.passes(records))


def _cost_over(name: str, records: Sequence[Record], heading: str) -> Column:
    """jflash's time over that of another contender."""

    def cell(record: Record) -> str:
        costs = (_time_over("jflash", name, which)(record) for which in figures.passes(records))
        return " / ".join(map(tables.factor, costs))

    return heading, cell


def _selected(run: Run) -> list[str]:
    records = group(run)
    described = shape_column(), options_column()
    gain = _speed_over("all causal keys", records)
    lengths = group(run, "lengths")
    memory = [_memory_column("jflash", f"{TITLES[x]}, MiB", x) for x in figures.passes(lengths)]
    columns = [*(("Milliseconds", cell) for _, cell in time_columns(lengths)), *memory]
    return [
        _milliseconds("A call", "Case", records, *described, last=gain),
        _titled("NSA's time and temporary memory:", by_case("Length", lengths, columns)),
    ]


def _single_keys(run: Run) -> list[str]:
    records = group(run)
    steps = group(run, "decoding")

    def rate(which: Pass) -> Column:
        ((_, cell),) = tables.rate_columns(records, which)
        return f"{TITLES[which]}, TFLOP/s", cell

    rates = [rate(which) for which in figures.passes(records)]
    times = [("Forward / backward alone, ms", cell) for _, cell in time_columns(records)]
    columns = [*time_columns(steps, 1e-6), _speed_over("all keys", steps)]
    return [
        by_case("Shape", records, [*times, *rates]),
        _titled("A layer of decoding, in microseconds:", by_case("Batch x length", steps, columns)),
    ]


def _neighborhood(run: Run) -> list[str]:
    records = group(run)
    gain = _speed_over("no mask", records)
    return [_milliseconds("A layer", "Case", records, shape_column(), options_column(), last=gain)]


def _additive(run: Run) -> list[str]:
    records = group(run)
    cost = _cost_over("booleans", records, "Time over booleans")
    return [_milliseconds("A call", "Hidden scores get", records, last=cost)]


def _relative(run: Run) -> list[str]:
    records = group(run)
    cost = _cost_over("without the term", records, "Time over no term")
    memory = [_memory_column(name, name) for name in ("jflash", "without the term")]
    return [
        _milliseconds("T5's bias", "Case", records, last=cost),
        _titled(
            "Temporary memory of forward + backward, in MiB:", by_case("Case", records, memory)
        ),
        _milliseconds("ALiBi", "Case", group(run, "alibi"), shape_column()),
    ]


def _terms(run: Run) -> list[str]:
    packed = group(run, "packed")
    return [
        _milliseconds("One causal row", "Term", group(run, "terms")),
        _milliseconds("Packed layers", "Model", packed, shape_column(), options_column()),
        _milliseconds("Triangle attention", "Case", group(run, "triangle"), shape_column()),
    ]


def _max_logits(run: Run) -> list[str]:
    records = group(run)
    costs = {TITLES[x]: _time_over("jflash", "without", x) for x in figures.passes(records)}
    table = ratios("Head size, length", records, costs, max, "{:.3f}")
    return [_titled("Time over that of the same call without it:", table)]


def _tangents(run: Run) -> list[str]:
    records = group(run)
    costs = {
        "A jvp over the forward pass": _time_over("jflash", "no tangent", "jvp"),
        "A MeanFlow step over forward + backward": _time_over("jflash", "no tangent", "meanflow"),
    }
    peers = figures.contenders(records, "peer")
    leads: dict[str, Measure] = {
        "Its defaults": _time_over("jvp-flash-attention", "jflash", "jvp"),
        "Its fastest setting": lambda record: figures.lead(record, peers, "jvp"),
    }
    times = by_case("Case", records, time_columns(records))
    return [
        _titled("Ratios of jflash's times:", ratios("Case", records, costs, max)),
        _titled("A jvp's speed over jvp-flash-attention:", ratios("Case", records, leads, min)),
        _titled("A jvp / a MeanFlow step, in milliseconds:", times),
    ]


def _hvp(run: Run) -> list[str]:
    records = group(run)
    orders = {"Reverse over reverse": "jflash", "Forward over reverse": "forward over reverse"}
    costs = {x: _time_over(name, "forward + backward", "hvp") for x, name in orders.items()}
    leads = {x: _time_over("flash-hog", name, "hvp") for x, name in orders.items()}
    memory = _memory_column("jflash", "jflash's temporary memory, MiB", "hvp")
    times = by_case("Case", records, [*time_columns(records), memory])
    return [
        _titled("Time over forward + backward:", ratios("Case", records, costs, max)),
        _titled("Speed over flash-hog:", ratios("Case", records, leads, min)),
        _titled("Times, in milliseconds:", times),
    ]


def _triton(run: Run) -> list[str]:
    dense, masks, small = (group(run, name) for name in ("dense", "masks", "small"))
    over_hopper = lead_column("Speed over Hopper", ["Hopper back end"], figures.passes(small))
    return [
        _milliseconds("The dense grid", "Case", dense),
        summary(dense),
        _milliseconds("A layer with each mask", "Mask", masks),
        summary(masks),
        _milliseconds("Causal float32", "Precision", group(run, "float32"), shape_column()),
        _milliseconds("Beside the Hopper back end", "Shape", small, last=over_hopper),
    ]


def _sparse(run: Run) -> list[str]:
    operations = group(run, "operations")
    over_dense = lead_column("Speed over the dense product", ["dense product"], ["forward"])

    def rate(name: str) -> Column:
        return name, lambda x: tables.measured(x, name, "forward", figures.byte_rate(x, name), 1e12)

    def of_copy(record: Record) -> str:
        return share(figures.byte_rate(record, "jflash"), figures.byte_rate(record, "copy"))

    columns = [shape_column(), rate("jflash"), rate("copy"), ("Share", of_copy)]
    return [
        _milliseconds("One call", "Function", operations, last=over_dense),
        summary(operations),
        _titled("Bandwidth, in TB/s:", by_case("Operation", group(run, "bandwidth"), columns)),
    ]


def _llama(run: Run) -> list[str]:
    return [_milliseconds("A step", "Rows", run["records"], shape_column())]


def _ring(run: Run) -> list[str]:
    columns = tables.rate_columns(run["records"], "both")
    return [_titled("TFLOP/s on each device:", by_case("Case", run["records"], columns))]


def _training(run: Run) -> list[str]:
    blocks = [_milliseconds("A step", "Model", run["records"], shape_column())]
    for record in run["records"]:
        found = {x: figures.figure(record, x, "both", "losses") for x in record["contenders"]}
        curves = {name: curve for name, curve in found.items() if isinstance(curve, list)}
        if len(curves) == 2:
            blocks += _loss_curves(curves)
    return blocks


def _loss_curves(curves: dict[str, list[float]]) -> list[str]:
    ours, theirs = curves.values()
    steps = sorted({1, *(max(1, len(ours) * eighth // 8) for eighth in range(1, 9))})
    rows = [[name, *(f"{x[step - 1]:.3f}" for step in steps)] for name, x in curves.items()]
    gaps = [abs(a / b - 1) for a, b in zip(ours, theirs, strict=True)]
    return [
        _titled("The loss, in nats a byte:", tables.table(["Step", *map(str, steps)], rows)),
        f"The curves differ by {statistics.mean(gaps):.1%} on average, "
        f"and by {max(gaps):.1%} at most.",
    ]


def _memory_column(name: str, heading: str, which: Pass = "both") -> Column:
    def cell(record: Record) -> str:
        size = figures.figure(record, name, which, "temporary_bytes")
        return number(None if isinstance(size, list) else size, 2**20)

    return heading, cell


def _scaling(run: Run) -> list[str]:
    compiled = group(run, "compile")
    memory = _memory_column("jflash", "Temporary memory, MiB")
    seconds = [("Seconds", cell) for _, cell in time_columns(compiled, unit=1)]
    long_rows = group(run, "memory")
    milliseconds = [("Milliseconds", cell) for _, cell in time_columns(long_rows)]
    return [
        _titled("Compile time:", by_case("Model", compiled, [shape_column(), *seconds])),
        _titled("One head of 128:", by_case("Case", long_rows, [memory, *milliseconds])),
    ]


def _cpu(run: Run) -> list[str]:
    records = group(run)
    passes = figures.passes(records)
    columns = time_columns(records)
    for peer in figures.contenders(records, "peer"):
        columns.append(lead_column(f"Speed over {peer}", [peer], passes))
    memory = [_memory_column(name, name) for name in ("jflash", "jax.nn")]
    return [
        _titled("Times, in milliseconds:", by_case("Length", records, columns)),
        _titled(
            "Temporary memory of causal forward + backward, in MiB:",
            by_case("Length", group(run, "memory"), memory),
        ),
    ]


_SECTIONS: dict[str, Callable[[Run], list[str]]] = {
    "dense": _dense,
    "models": _models,
    "drawn": _drawn,
    "wide": _wide,
    "decoding": _decoding,
    "paged": _paged,
    "fp8": _fp8,
    "mixed": _mixed,
    "prefill": _prefill,
    "mla": _mla,
    "masks": _masks,
    "selected": _selected,
    "single_keys": _single_keys,
    "neighborhood": _neighborhood,
    "additive": _additive,
    "terms": _terms,
    "relative": _relative,
    "max_logits": _max_logits,
    "tangents": _tangents,
    "hvp": _hvp,
    "triton": _triton,
    "sparse": _sparse,
    "llama": _llama,
    "ring": _ring,
    "training": _training,
    "scaling": _scaling,
    "cpu": _cpu,
}
