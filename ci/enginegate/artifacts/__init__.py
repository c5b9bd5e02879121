"""What a case is made from: models, data sets, the store of what was built, and their fingerprints."""
