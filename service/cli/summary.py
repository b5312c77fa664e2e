"""A report, for people."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

from eaves.units import scaled
from service.cli.terminal import complain, say, table

if TYPE_CHECKING:
    from eaves.report import Report, Timing

_MOST_OPS = 12
_MOST_NAMES = 6


def show_verdict(report: Report, remark: str = "") -> None:
    if timed := report.comparison:
        say(f"{timed.verdict}.", "bold green" if timed.low > 1 else "bold yellow")
        say(f"{timed.evidence} {remark}".rstrip())
    else:
        say(f"{report.verdict}.", "bold")
    say()


def show_change(report: Report) -> None:
    before, after, weights = report.before, report.after, report.weights
    changes = {op: after.ops.get(op, 0) - before.ops.get(op, 0) for op in before.ops | after.ops}
    changed = sorted(filter(changes.get, changes), key=lambda op: (-abs(changes[op]), op))[:_MOST_OPS]
    counts: list[tuple[str, object, object]] = [("Nodes", before.nodes, after.nodes)]
    counts += [(f"  {op}", before.ops.get(op, 0), after.ops.get(op, 0)) for op in changed]
    if not report.counts_own_nodes:
        counts = [("Nodes", sum(report.source_ops.values()), ""), ("Ops for XLA", "", after.nodes)]
    amounts = [
        ("Arithmetic", before.flops, after.flops, "FLOP"),
        ("Memory traffic", before.bytes, after.bytes, "B"),
        ("Weights", weights.before_bytes, weights.after_bytes, "B"),
    ]
    rows = [(label, scaled(old, unit), scaled(new, unit)) for label, old, new, unit in amounts]
    table(["", "Before", "After"], [*counts, *rows], numbers=[1, 2])
    if report.unpriced_ops:
        say(f"Unpriced, and so missing from the arithmetic: {_most_used(report.unpriced_ops)}.")
    say(f"Rules: {_most_used(dict.fromkeys(report.rule_sources, 0) | report.rules)}. Search: {report.stop_reason}.")
    if timed := report.measurement:
        say(f"A run took {_spread(timed.optimized)} with the rules, and {_spread(timed.plain)} with none.")


def show_checks(report: Report) -> None:
    check, built = report.verification, report.compilation
    if check.status == "passed":
        say(
            f"Verified against {check.reference}: largest error {check.max_error:.2g}, allowed {check.tolerance:g}.",
            "green",
        )
    elif check.status == "unchecked":
        say("UNCHECKED: the result was not confirmed against an independent run of the original.", "bold yellow")
    else:
        say("NOT VERIFIED: checking was switched off.", "bold yellow")
    if built.status == "compiled" and (built.device or built.aliased_bytes):
        parts = {"arguments": built.argument_bytes, "outputs": built.output_bytes}
        parts |= {"temporary": built.temporary_bytes, "aliased": built.aliased_bytes}
        memory = ", ".join(f"{name} {scaled(count or 0, 'B')}" for name, count in parts.items())
        say(f"Compiled for {built.device_kind}. Memory: {memory}.")
    if report.fallback:
        say("FALLBACK: the fully optimized model failed its check, so this one uses fewer rules.", "bold yellow")
        complain("warning", f"this is a bug in Eaves, please report it: {report.fallback}")
    for warning in report.warnings:
        complain("warning", warning)
    for note in report.notes:
        say(f"Note: {note}")


def _spread(timing: Timing) -> str:
    return f"{scaled(timing.median, 's')} ({scaled(timing.low, 's')} to {scaled(timing.high, 's')})"


def _most_used(counts: Mapping[str, int]) -> str:
    names = sorted(counts, key=lambda name: -counts[name])
    rest = f" and {len(names) - _MOST_NAMES} more" if len(names) > _MOST_NAMES else ""
    return ", ".join(names[:_MOST_NAMES]) + rest or "none applied"
