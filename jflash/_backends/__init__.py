"""The back ends. `base` says what one is, and `_dispatch.choose` lists them in order."""
