"""Puts each finding beneath the one that explains it, so that one fault reads as one. No I/O."""

from collections.abc import Sequence

from proxy.health.findings import Finding


def arranged(findings: Sequence[Finding]) -> list[Finding]:
    """Problems before warnings, each followed by its effects, which get `effect_of`."""
    by_id = {each.id: each for each in findings}

    def root_of(finding: Finding) -> Finding:
        causes = (by_id[each] for each in finding.due_to if each in by_id)
        # Beneath a mere warning, a problem would be told to nobody.
        cause = next((each for each in causes if each.is_problem or not finding.is_problem), None)
        return root_of(cause) if cause else finding

    roots, effects = [], dict[str, list[Finding]]()
    for each in sorted(findings, key=lambda each: not each.is_problem):
        if (root := root_of(each)) is each:
            roots.append(each)
        else:
            effects.setdefault(root.id, []).append(each._replace(effect_of=root.id))
    return [each for root in roots for each in (root, *effects.pop(root.id, ()))]
