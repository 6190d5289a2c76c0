"""Whole jobs. They report progress to a callback and never print."""
