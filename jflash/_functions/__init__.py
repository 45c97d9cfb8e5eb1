"""Users' mask functions and `score_mod`s, as jaxprs whose captured arrays are pytree leaves."""
