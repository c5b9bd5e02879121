"""The controller's objects behind the fixtures: they drive the store, the workers and the gates."""
