"""One adapter for each library's protocol."""
