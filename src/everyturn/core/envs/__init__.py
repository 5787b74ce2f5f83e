"""Environments of every protocol as ticks, in this process or in subprocesses."""
