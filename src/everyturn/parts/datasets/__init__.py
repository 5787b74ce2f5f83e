"""Recorded experience: Parquet and Minari."""
