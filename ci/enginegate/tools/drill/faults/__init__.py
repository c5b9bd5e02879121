"""Runtime defects. Each takes the `Patches` of a loaded engine, and imitates a kind of defect, not its kernel."""
