"""What plugs into the core, and is loaded when it is asked for."""
