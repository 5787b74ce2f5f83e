"""Learning curves, and the page that shows runs."""
