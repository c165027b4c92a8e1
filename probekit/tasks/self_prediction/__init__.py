"""Tasks in which a model predicts its own output."""
