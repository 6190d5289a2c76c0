"""Flax networks, and the convolution and pooling they share."""
