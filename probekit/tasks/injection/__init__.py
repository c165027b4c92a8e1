"""Concepts, their vectors, and trials that inject them."""
