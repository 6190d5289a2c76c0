"""Networks, their preprocessing, and the kernels that they run on."""
