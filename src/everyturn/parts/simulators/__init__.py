"""Compiled simulators: from the class that a user marks to machine code that steps records."""
