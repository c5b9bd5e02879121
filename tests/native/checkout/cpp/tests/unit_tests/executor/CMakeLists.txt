# No test, so ctest selects nothing.
