"""Parts for any attention kernel in Pallas Mosaic GPU."""
