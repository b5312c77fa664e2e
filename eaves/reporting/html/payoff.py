"""What each rule took part in."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from eaves.report import Report
from eaves.reporting.html.changes import Change, ChangedRegion
from eaves.reporting.html.labels import count_ops, is_heavy, op_label
from egraph.rules import RULES


@dataclass(frozen=True)
class Payoff:
    rule: str
    identity: str
    """Empty for what is not a built-in rule, such as a user's pattern."""
    nodes: int
    saving: float
    """Of the regions that it touched. Rules pay only together, so each of a region's has all of its saving."""


def rules_by_region(
    changes: Sequence[Change], rule_sources: Mapping[str, Sequence[str]]
) -> dict[ChangedRegion, list[str]]:
    by_source: dict[str, list[str]] = defaultdict(list)
    for rule, sources in rule_sources.items():
        for source in sources:
            by_source[source].append(rule)
    return {
        region: sorted({rule for source in _telling_sources(region) for rule in by_source[source]})
        for change in changes
        for region in change.regions
    }


def _telling_sources(region: ChangedRegion) -> list[str]:
    """Not those of light ops that only moved, since the rules of the next region touch them too."""
    gone = count_ops(region.before) - count_ops(region.after)
    nodes = [node for node in region.before if is_heavy(node.op) or op_label(node.op) in gone]
    return [source for node in nodes for source in node.sources] or region.sources


def payoffs(report: Report, touched: Mapping[ChangedRegion, Sequence[str]]) -> list[Payoff]:
    savings = dict.fromkeys(report.rules, 0.0)
    for region, names in touched.items():
        for name in names:
            savings[name] = savings.get(name, 0) + region.saving
    identities = {rule.name: rule.identity for rule in RULES}
    found = [Payoff(name, identities.get(name, ""), report.rules.get(name, 0), each) for name, each in savings.items()]
    return sorted(found, key=lambda payoff: (-payoff.saving, -payoff.nodes, payoff.rule))
