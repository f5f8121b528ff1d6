"""The brief, maps and messages that present a capacity summary."""
