"""The Team tab, for the lead."""
