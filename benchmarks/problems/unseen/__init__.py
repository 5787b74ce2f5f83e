"""Two more problems, which show whether the defaults hold beyond those that they were tuned on.

Tune nothing on them. `python -m benchmarks.suite --unseen` trains on them.
"""

from benchmarks.problems import Problem
from benchmarks.problems.unseen import first, second

UNSEEN = {
    "unseen-1": Problem(first.Field, {}, first.rule, 200),
    "unseen-2": Problem(second.Stream, {}, second.rule, 300),
}
