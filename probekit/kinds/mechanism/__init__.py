"""What inside a model carries its self-report: attention, confidence heads, and ablations."""
