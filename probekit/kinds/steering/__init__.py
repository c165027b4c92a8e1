"""Steering detection: does the model notice a concept that is added to its state?"""
