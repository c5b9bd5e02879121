"""`enginegate check`: one case of a model and some flags, and the test module that runs the standard checks on it."""
