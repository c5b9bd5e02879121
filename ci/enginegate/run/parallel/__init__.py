"""Runs cases side by side. Each lane is a fork of the controller, with warm workers of its own."""
