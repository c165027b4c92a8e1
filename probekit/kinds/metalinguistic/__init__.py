"""Do a model's prompted judgements of language follow its own probabilities, beyond a similar model's?"""
