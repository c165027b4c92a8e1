"""Labels from a model's states, and the episodes that show them."""
