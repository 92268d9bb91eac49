"""Formats the results of the tools as text or JSON. Names come from files, so they are escaped."""

import dataclasses
import json
from collections.abc import Iterator, Sequence
from typing import Any

_MAX_LISTED = 8


def escaped(text: str) -> str:
    """Keep control characters from reaching the terminal."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def as_json(result: Any) -> str:
    # JSON has no NaN or infinity, so they become null.
    values = json.loads(json.dumps(dataclasses.asdict(result)), parse_constant=lambda name: None)
    return json.dumps(values, indent=2)


def as_text(command: str, result: Any) -> str:
    lines, problems = _LINES[command](result), getattr(result, "problems", ())
    remarks = [f"{'error' if problem.is_error else 'warning'}: {problem}" for problem in problems]
    remarks += [f"note: {note}" for note in result.notes]
    return "\n".join(map(escaped, [*lines, *([""] if remarks else []), *remarks]))


def _inspect(summary: Any) -> Iterator[str]:
    ranks = [_count(summary.world_size, "rank")] if summary.world_size else []
    facts = {
        "path": summary.path,
        "format": summary.format,
        "size": f"{_size(summary.bytes)} in {_count(summary.files, 'file')}",
        "saved on": "; ".join([*ranks, *summary.topology]) or "not recorded",
        "versions": ", ".join(" ".join(item) for item in summary.versions.items()),
        "also holds": _listed(summary.others),
    }
    yield from _table([row for row in facts.items() if row[1]], "<<")
    amounts = [("weights", amount) for amount in summary.weights]
    for optimizer in summary.optimizers:
        library = f" of {optimizer.library}" if optimizer.library else ""
        names = "with names" if optimizer.has_names else "without names"
        facts = {
            "optimizer": f"{optimizer.algorithm or 'unknown'}{library}, under {optimizer.key!r}",
            "step": "not recorded" if optimizer.step is None else str(optimizer.step),
            "parameters": f"{optimizer.parameters} {names}, in {_count(optimizer.groups, 'group')}"
            f"; {optimizer.parameters_with_state} with state",
            "moments": ", ".join(optimizer.moments) or "none",
        }
        yield ""
        yield from _table(list(facts.items()), "<<")
        amounts += [(optimizer.key, amount) for amount in optimizer.state]
    rows = [(part, x.precision, f"{x.elements:,}", _size(x.bytes)) for part, x in amounts]
    yield ""
    yield from _table([("part", "precision", "elements", "size"), *rows], "<<>>")


def _verify(verdict: Any) -> Iterator[str]:
    yield f"{verdict.path}: {'OK' if verdict.ok else 'BAD'}"


def _diff(comparison: Any) -> Iterator[str]:
    rows = [
        (str(x.parameter), x.moment, f"{x.relative:.3g}", f"{x.largest:.3g}")
        for x in comparison.moments
    ]
    yield from _table([("parameter", "moment", "relative error", "largest error"), *rows], "<<>>")
    yield ""
    findings = [(f"step {a} in A, but {b} in B", name) for name, a, b in comparison.steps]
    findings += [(f"{field} differs", name) for name, field in comparison.others]
    for finding in dict(findings):
        yield f"{finding}: {_listed([str(name) for text, name in findings if text == finding])}"
    yield from comparison.unmatched
    differing = [x.relative for x in comparison.moments if x.largest]
    if comparison.identical:
        yield "The optimizer state is identical. Weights and settings were not compared."
    else:
        worst = f", by a relative error of up to {max(differing):.3g}" if differing else ""
        yield f"{len(differing)} of {_count(len(rows), 'moment')} differ{worst}."


def _convert(conversion: Any) -> Iterator[str]:
    size = _size(conversion.bytes)
    yield f"Wrote {conversion.destination} ({conversion.format}, {size}) from {conversion.source}."
    if conversion.left_out:
        yield f"Left out: {_listed(conversion.left_out)}."


_LINES = {"inspect": _inspect, "verify": _verify, "diff": _diff, "convert": _convert}


def _table(rows: Sequence[Sequence[str]], alignments: str) -> Iterator[str]:
    cells = [[escaped(cell) for cell in row] for row in rows]
    widths = [max(10, *map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        padded = (f"{c:{a}{w}}" for c, a, w in zip(row, alignments, widths, strict=True))
        yield "  ".join(padded).rstrip()


def _listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - _MAX_LISTED} more" if len(names) > _MAX_LISTED else ""
    return ", ".join(names[:_MAX_LISTED]) + more


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _size(size: int) -> str:
    power = min(max(size.bit_length() - 1, 0) // 10, 4)
    return f"{size / 1024**power:.1f} {' KMGT'[power]}iB" if power else f"{size} B"
