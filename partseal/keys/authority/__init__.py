"""The key authority at work on a HOME: its vault and its commands."""
