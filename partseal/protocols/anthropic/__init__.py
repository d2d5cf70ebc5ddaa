"""Anthropic's API: Messages, token counting, files and models."""
