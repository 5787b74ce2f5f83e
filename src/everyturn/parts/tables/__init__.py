"""From a table of logged decisions to a dataset."""
