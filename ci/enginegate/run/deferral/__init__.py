"""Record here, judge there: `--record` and `enginegate judge`. See docs/recording.md."""
