"""Experience as episode objects, with the interface of RLlib's."""

from everyturn.episodes.logs import to_batch, to_logs
from everyturn.episodes.multi import MultiAgentEpisode
from everyturn.episodes.single import SingleAgentEpisode

__all__ = ["MultiAgentEpisode", "SingleAgentEpisode", "to_batch", "to_logs"]
