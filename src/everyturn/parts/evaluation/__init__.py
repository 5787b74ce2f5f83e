"""Playing without learning: reports, tournaments and videos."""
