"""One folder for each kind of study. No kind imports another."""
