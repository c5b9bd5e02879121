"""From a case in a report to the same failure here, and from there to its smallest cause."""
