test_program(runtimeTest)
