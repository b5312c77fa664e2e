"""Letting the TPU compiler's own estimate decide, as most gains there are within the cost model's error."""

from __future__ import annotations

from typing import TYPE_CHECKING

from eaves.artifacts import Artifact, OnnxArtifact

if TYPE_CHECKING:
    from eaves.optimizer import Optimizer


def cheaper_plain(job: Optimizer, optimized: Artifact) -> tuple[Artifact | None, list[str]]:
    """The plain graph, compiled, if XLA estimates fewer cycles for it. And a note on the comparison."""
    if isinstance(optimized, OnnxArtifact) or job.options.platform != "tpu" or job.options.effort == "fast":
        return None, []
    # A user's pattern may be wanted for something other than speed.
    if job.patterns.rules or not optimized.outcome.rule_sources:
        return None, []
    if not (ours := optimized.compilation.estimated_cycles):
        return None, []
    plain = job.artifact(job.search([]))
    assert not isinstance(plain, OnnxArtifact)
    with job.stages.timed("compile"):
        plain.compile()
    if not (theirs := plain.compilation.estimated_cycles):
        return None, []
    note = f"XLA estimates {ours:,} cycles for the optimized graph and {theirs:,} for the plain one"
    return (plain, [f"{note}, which was kept."]) if theirs < ours else (None, [f"{note}."])
