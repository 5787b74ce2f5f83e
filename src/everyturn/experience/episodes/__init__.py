"""Experience as episode objects, with the interface of RLlib's."""

from everyturn.experience.episodes.logs import to_batch, to_logs
from everyturn.experience.episodes.multi import MultiAgentEpisode
from everyturn.experience.episodes.single import SingleAgentEpisode

__all__ = ["MultiAgentEpisode", "SingleAgentEpisode", "to_batch", "to_logs"]
