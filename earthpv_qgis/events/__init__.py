"""The event log of user actions: its model, store, projections and migrations."""
