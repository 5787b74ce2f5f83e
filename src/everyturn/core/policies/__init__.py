"""Which agent gets which policy; leagues; and loading policies."""
