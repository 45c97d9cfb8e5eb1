"""Which tiles of scores a kernel visits, which it must mask, and which tokens take no part."""
