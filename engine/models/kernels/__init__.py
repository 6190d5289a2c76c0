"""Convolution, pooling and attention. The fastest form depends on the platform, the result not."""

from typing import Any

from jax.sharding import NamedSharding

from engine.models.kernels.cpu import CpuKernels
from engine.models.kernels.portable import Kernels

PORTABLE, CPU = Kernels(), CpuKernels()


def for_devices(sharding: NamedSharding) -> Kernels:
    """By the devices that a program is compiled for, which need not be this machine's."""
    devices: set[Any] = sharding.device_set
    return CPU if all(device.platform == "cpu" for device in devices) else PORTABLE
