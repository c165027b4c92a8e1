"""A paradigm that a user writes as one function."""
