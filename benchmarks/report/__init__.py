"""Makes tables and charts from stored runs. It reads nothing else, and needs no device."""
