"""The names of the columns that several layers read."""

from everyturn.core.spaces.masks import MASK

SINGLE_AGENT = "agent"  # the id of the agent of a single-agent environment
INFOS = "infos"
GLOBAL_STATE = "global_state"
LOGP = "action_logp"
STATE_IN, STATE_OUT = "state_in", "state_out"  # a recurrent model's, before and after a step
ACTOR_STATE = "state"  # what an actor carries from each step of an agent to the next
GROUP = "group"  # equal in the rows that act at one tick of one episode
IDENTITY = ("env", "agent", "t", "tick", GROUP)  # on request, they say whose step a row is
TIME = "clock_time"  # what the environment's own clock showed at an observation; NaN if unknown
ELAPSED = "elapsed"  # on that clock, from `obs` to `new_obs`
LATER_T = "t of the next observation"  # in a batch whose views ask for it
# The extra columns that arrive with an observation. The others arrive with the action.
OBSERVED = (MASK, INFOS, TIME)
