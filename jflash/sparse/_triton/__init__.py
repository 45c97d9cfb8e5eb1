"""The block-sparse kernels in Triton."""
