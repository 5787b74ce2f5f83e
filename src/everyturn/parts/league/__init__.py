"""Populations: the league, and PSRO."""
