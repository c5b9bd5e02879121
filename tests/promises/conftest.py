collect_ignore = ["3931daf", "project"]  # users' suites, which the tests here run through enginegate
