"""Watching a run: metrics, validation, evaluation, profiles, the deadline and callbacks."""
