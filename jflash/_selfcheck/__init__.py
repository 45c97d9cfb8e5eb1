"""A float64 reference and a timer, for `python -m jflash`. They use nothing else of jflash."""
