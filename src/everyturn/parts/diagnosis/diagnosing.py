"""Makes every check on every run, and puts the results into words."""

import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from everyturn.parts.diagnosis.checks import Checks, Finding
from everyturn.parts.diagnosis.history import History, NotChecked
from everyturn.parts.diagnosis.trials import Trials
from everyturn.parts.evaluation.arena import Arena

_DECISIVE = ("updates", "rewards")
_NO_CEILING = "No check knows the best possible return, so compare the run with a rule of your own."


class Diagnosis(NamedTuple):
    """That of one entry. `notes` say which checks were not made, and which found no trouble."""

    findings: list[Finding]
    notes: list[str]

    def lines(self) -> Iterator[str]:
        for each in self.findings:
            yield f"{each.title}. {each.evidence}\n  Try this: {each.advice}"
        yield from self.notes


def diagnose(
    entries: Mapping[str, Sequence[Path]], arena: Arena | str, seconds: float
) -> dict[str, Diagnosis]:
    """`arena` has the runs of the `entries` among its players, or else is the reason for none.

    No episode is played after `seconds`.
    """
    deadline, found = time.monotonic() + seconds, {}
    for name, runs in entries.items():
        results = {}
        for seed, run in enumerate(runs):
            history = History(run.expanduser())
            trials = Trials(arena, name, seed, history.rivals, deadline)
            results[run] = dict(_results(Checks(history, trials)))
        found[name] = _merged(results)
    return found


def _results(checks: Checks) -> Iterator[tuple[str, Finding | NotChecked | None]]:
    cause: NotChecked | None = None
    for topic, check in checks.by_topic().items():
        try:
            result: Finding | NotChecked | None = cause or check()
        except NotChecked as error:
            result = error
        if isinstance(result, Finding) and topic in _DECISIVE:
            cause = NotChecked("These say nothing until the run has had a chance to learn.")
        yield topic, result


def _merged(results: Mapping[Path, Mapping[str, Finding | NotChecked | None]]) -> Diagnosis:
    """Seeds that share a finding give it once, with the evidence of the first."""

    def among(runs: Sequence[Path]) -> str:
        names = ", ".join(run.name for run in runs[:5]) + ", ..." * (len(runs) > 5)
        return f" ({names})" * (len(runs) < len(results))

    findings, clear, unmade = [], [], defaultdict[str, list[str]](list)
    for topic in dict.fromkeys(topic for each in results.values() for topic in each):
        own = {run: each.get(topic) for run, each in results.items()}
        if found := {run: x for run, x in own.items() if isinstance(x, Finding)}:
            run, first = next(iter(found.items()))
            if len(results) > 1:
                title = f"{first.title}, in {len(found)} of {len(own)} seeds{among([*found])}"
                first = Finding(title, f"For {run.name}: {first.evidence}", first.advice)
            findings.append(first)
        if skipped := [run for run, x in own.items() if isinstance(x, NotChecked)]:
            unmade[str(own[skipped[0]])].append(topic + among(skipped))
        clear += [topic] * (not found and not skipped)
    notes = [f"Not checked: {', '.join(topics)}. {reason}" for reason, topics in unmade.items()]
    notes += [f"No trouble showed in: {', '.join(clear)}."] * bool(clear)
    return Diagnosis(findings, notes + [_NO_CEILING] * (not findings))
