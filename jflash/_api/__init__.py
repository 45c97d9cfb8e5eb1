"""The public functions: each checks its arguments once, into a `Call`, and runs that."""
