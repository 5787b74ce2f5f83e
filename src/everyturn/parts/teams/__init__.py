"""Learning from a team's joint steps."""
