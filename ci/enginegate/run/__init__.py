"""One run, from its options to its report. `runner` is the list of steps; start there."""
