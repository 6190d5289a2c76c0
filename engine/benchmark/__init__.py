"""Suites that time patchjet and its peers side by side."""
