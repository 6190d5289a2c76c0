"""Devices, the step, and the one loop that trains every model."""
