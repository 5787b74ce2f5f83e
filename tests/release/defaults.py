"""The defaults that differ on purpose from those that a release pinned."""

# By the line of `interface.txt` that gave the old default, the line that gives today's.
# The changelog must show each of these settings with its old value.
CHANGED = {
    "record(explore=False)": "record(explore=None)",
}
