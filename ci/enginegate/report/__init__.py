"""One model of results, read from JUnit and written as JUnit, JSON, Markdown and a terminal table."""
