"""Drops the stages that nothing needs, joins loops of one shape, and shares out memory."""

from collections import defaultdict

from everyturn.parts.compiling.stages import (
    IndexCheck,
    InTorch,
    Loop,
    Stage,
    loads_of,
    reads,
    reads_anywhere,
    writes,
)
from everyturn.parts.compiling.tracing import Ref, Trace

_CACHE_LINE = 64
_MOST_STORES = 48  # in one loop, which keeps it quick to compile


def fused(stages: list[Stage], trace: Trace) -> list[Stage]:
    lasting = {*range(trace.inputs), *trace.outside, *(each.buffer for each in trace.outputs)}
    stages = _joined(_needed(stages, lasting))
    _keep_in_registers(stages, lasting)
    return stages


def _needed(stages: list[Stage], lasting: set[int]) -> list[Stage]:
    wanted, kept = set(lasting), []
    for stage in reversed(stages):
        if isinstance(stage, InTorch | IndexCheck) or writes(stage)[0].buffer in wanted:
            wanted.update(each.buffer for each in reads(stage))
            kept.append(stage)
    return kept[::-1]


def _joined(stages: list[Stage]) -> list[Stage]:
    """A loop joins the latest stage that it must follow, or else a later one, if that fits."""
    result: list[Stage] = []
    # By buffer: the place of a stage, what it touches there, and whether it writes to that.
    touches: dict[int, list[tuple[int, Ref, bool]]] = defaultdict(list)
    checked = 0  # no gather may move before the check of its indices
    for stage in stages:
        mine = [(x, False) for x in reads(stage)] + [(x, True) for x in writes(stage)]
        conflicts = [
            (place, ref == theirs)
            for ref, writing in mine
            for place, theirs, written in touches[ref.buffer]
            if (writing or written) and ref.overlaps(theirs)
        ]
        place = len(result)
        if isinstance(stage, Loop) and not stage.product:
            # In one loop, two stages may only meet at the same entry.
            first = max((at + (not same) for at, same in conflicts), default=place - 1)
            first = max(first, checked if reads_anywhere(stage) else 0)
            follows = {at for at, _ in conflicts}
            places = range(first, place)
            place = next((at for at in places if _fits(result[at], stage, at in follows)), place)
        if place == len(result):
            result.append(stage)
        else:
            result[place].stores += stage.stores  # type: ignore[union-attr]
        checked = len(result) if isinstance(stage, IndexCheck) else checked
        for ref, writing in mine:
            touches[ref.buffer].append((place, ref, writing))
    return result


def _fits(host: Stage, loop: Loop, follows: bool) -> bool:
    """A product takes only what works on its result, since that is in the cache."""
    if not isinstance(host, Loop) or host.shape != loop.shape or len(host.stores) >= _MOST_STORES:
        return False
    return follows or not host.product


def _keep_in_registers(stages: list[Stage], lasting: set[int]) -> None:
    """A loop passes a value to its own later stores without memory."""
    read_later = set(lasting)
    for stage in reversed(stages):
        if not isinstance(stage, Loop):
            read_later.update(each.buffer for each in reads(stage))
            continue
        targets = [each.target for each in stage.stores]
        for place, target in enumerate(targets):
            if target.buffer not in read_later or target in targets[place + 1 :]:
                stage.unstored.add(place)
        for place, store in enumerate(stage.stores):
            read_later.update(x.buffer for x in loads_of([store.value]) if x not in targets[:place])
        read_later.update(each.buffer for each in reads_anywhere(stage))


def offsets_of(used: list[set[int]], trace: Trace) -> tuple[dict[int, int], int]:
    """Where each temporary buffer lies, and the bytes of all, if stage i uses those in `used[i]`.

    Memory that has just been freed is taken first, since it is in the cache.
    """
    last = {buffer: place for place, buffers in enumerate(used) for buffer in buffers}
    last |= {each.buffer: len(used) for each in trace.outputs}
    offsets: dict[int, int] = {}
    free: dict[int, list[int]] = defaultdict(list)  # by size
    total = 0
    for place, buffers in enumerate([*used, {each.buffer for each in trace.outputs}]):
        own = sorted(x for x in buffers if x >= trace.inputs and x not in trace.outside)
        # A line more, so that buffers of one size do not all compete for the same sets of a cache.
        sizes = {x: trace.sizes[x] + -trace.sizes[x] % _CACHE_LINE + _CACHE_LINE for x in own}
        for buffer in (x for x in own if x not in offsets):
            if free[sizes[buffer]]:
                offsets[buffer] = free[sizes[buffer]].pop()
            else:
                offsets[buffer], total = total, total + sizes[buffer]
        for buffer in (x for x in own if last[x] == place):
            free[sizes[buffer]].append(offsets[buffer])
    return offsets, total
