"""Turns knobs in the reference: for the slope of an engine's error along each, or to try a supposed fault."""
