"""Attention, and the caches that hold its keys and values."""
