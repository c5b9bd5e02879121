"""`--reuse`: replays the passed checks of a case whose every input is unchanged."""
