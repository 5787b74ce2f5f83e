"""The environments and games that come with everyturn, written as any user's would be."""
