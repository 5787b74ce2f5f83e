"""The names of the columns that several layers read."""

from everyturn.spaces.masks import MASK

SINGLE_AGENT = "agent"  # the id of the agent of a single-agent environment
INFOS = "infos"
GLOBAL_STATE = "global_state"
LOGP = "action_logp"
STATE_IN, STATE_OUT = "state_in", "state_out"  # a recurrent model's, before and after a step
# The extra columns that arrive with an observation. The others arrive with the action.
OBSERVED = (MASK, INFOS)
