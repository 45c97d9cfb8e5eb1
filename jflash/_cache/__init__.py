"""`KVCache`. Its `Ledger` says which page holds which tokens, and its `Pool`s hold them."""
