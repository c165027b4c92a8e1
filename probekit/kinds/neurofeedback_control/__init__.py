"""The control task: can the model move its own state along an axis when it is asked to?"""
