"""What the Hopper and Triton back ends share: all that XLA does around their kernels."""
