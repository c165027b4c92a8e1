"""Belief Dominance: labels from which of two answers the states hold while the model reasons."""
