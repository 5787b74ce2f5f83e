"""Whole episodes from their chunks, as a recording plays them and a server logs them."""

from collections.abc import Iterable, Iterator

from everyturn.core.experience import rules
from everyturn.parts.episodes.records import ChunkRecord


def joined(whole: ChunkRecord, later: ChunkRecord) -> ChunkRecord:
    known = {agent.id_: agent.rows for agent in whole.agents}
    for agent in later.agents:
        if agent.id_ in known:
            known[agent.id_].extend(agent.rows)
            known[agent.id_].redate_end(0)
        else:
            whole.agents.append(agent)
    if whole.clock and later.clock:
        whole.clock = whole.clock[0], *later.clock[1:]
    whole.end, whole.uncredited = later.end, whole.uncredited + later.uncredited
    return whole


def finished(
    chunks: Iterable[ChunkRecord], running: dict[str, ChunkRecord], last: bool
) -> Iterator[ChunkRecord]:
    """The episodes that end in `chunks`. After the `last` ones, those `running` are truncated."""
    for chunk in chunks:
        earlier = running.pop(chunk.id_, None)
        whole = joined(earlier, chunk) if earlier else chunk
        if any(whole.end):
            yield whole
        else:
            running[chunk.id_] = whole if earlier else whole.copy()
    for id_ in [*running] if last else ():
        (whole := running.pop(id_)).end = False, True
        for span in (agent.rows for agent in whole.agents if not agent.rows.done):
            rules.give_up(span.log.rows, span.head, True)
        yield whole
