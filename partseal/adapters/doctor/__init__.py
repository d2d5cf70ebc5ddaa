"""Checks of one node's set-up. They write nothing there, and call only its settings' addresses and this machine."""
