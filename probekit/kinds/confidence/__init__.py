"""Does a model know when it is right, better than others can tell from the question?"""
