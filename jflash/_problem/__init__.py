"""One valid attention call as data. It is all that a back end sees."""
