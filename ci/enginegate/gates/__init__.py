"""Probes, and pure functions from what they measured to verdicts."""
