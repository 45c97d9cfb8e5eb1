"""From a `Problem` to a back end: its choice, differentiation, and each device's share."""
