"""The audit: can the model learn, in context, labels that were taken from its own states?"""
