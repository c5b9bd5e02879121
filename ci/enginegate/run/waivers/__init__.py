"""Waivers: the known failures in waives.txt."""
