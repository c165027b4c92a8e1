"""Does a model predict its own behaviour better than other models predict it?"""
