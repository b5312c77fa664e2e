"""The patterns of one job: their rules, and what became of each."""

from collections import Counter
from collections.abc import Mapping, Sequence
from os import PathLike

from eaves.patterns.definition import JobPattern, Setting
from eaves.patterns.files import load_patterns
from eaves.patterns.pattern import Pattern, declaration_of
from eaves.report import PatternUse
from egraph.core.rule import Rule
from egraph.patterns.rule import PatternRule, pattern_rule
from egraph.patterns.spellings import reopening, spelling_rules
from egraph.patterns.steps import PatternError
from egraph.search import Outcome
from tensor_ir.errors import VerificationError
from tensor_ir.ops.call import NamedCall


class JobPatterns:
    def __init__(self, given: Sequence[Pattern | str | PathLike[str]], setting: Setting) -> None:
        loaded = (
            each
            for item in dict.fromkeys(given)
            for each in ([item] if isinstance(item, Pattern) else load_patterns(item))
        )
        patterns = [JobPattern(declaration_of(pattern), setting) for pattern in dict.fromkeys(loaded)]
        for name, count in Counter(pattern.name for pattern in patterns).items():
            if count > 1:
                raise PatternError(f"{count} patterns are called {name!r}: give each its own name=")
        self._patterns = {_rule(pattern): pattern for pattern in patterns}
        kinds = {step.kind for pattern in patterns for step in pattern.outline.ops}
        priced = [each.name for each in patterns if each.declaration.domain and not each.declaration.forced]
        self.rules: list[Rule] = [
            *self._patterns,
            *(rule for rule in spelling_rules(kinds) if rule.exact or not setting.exact),
            *([reopening(priced)] if priced else []),
        ]

    def report(self, outcome: Outcome, fallback: str | None) -> dict[str, PatternUse]:
        calls = {node.op.label for node in outcome.graph.all_nodes() if isinstance(node.op, NamedCall)}
        uses = {}
        for rule, pattern in self._patterns.items():
            used = rule.name in (calls if pattern.declaration.domain else outcome.rule_sources)
            if rule.required and fallback and not used:
                raise VerificationError(
                    f"pattern {rule.name!r} is required, but the result passes only without it: {fallback}"
                )
            reason = None if used else _why_unused(rule, fallback)
            uses[rule.name] = PatternUse(matches=len(rule.finder.places), used=used, reason=reason)
        return uses


def unused_warnings(uses: Mapping[str, PatternUse]) -> list[str]:
    return [f"pattern {name!r} was not used: {use.reason}" for name, use in uses.items() if not use.used]


def _rule(pattern: JobPattern) -> PatternRule:
    declared = pattern.declaration
    same_ops = declared.replacement is None and pattern.implementation is None
    return pattern_rule(pattern, forced=declared.forced, required=declared.required, exact=same_ops or pattern.exact)


def _why_unused(rule: PatternRule, fallback: str | None) -> str:
    if not rule.finder.places:
        return f"it does not match: {rule.finder.why_not()}"
    if fallback:
        return "it matches, but the result had to be built with fewer rules"
    return "it matches, but is not predicted to be faster; pass required=True to use it anyway"
