"""Signing in to the review page from other machines."""
