"""The user's own self-report question, set out in study.toml."""
