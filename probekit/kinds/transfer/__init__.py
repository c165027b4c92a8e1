"""Does training a model to report on one task help it report on another?"""
