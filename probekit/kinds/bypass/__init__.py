"""Does an intervention reach the report through the state, or by a path that skips it?"""
