"""Games that come with everyturn, as array environments."""
