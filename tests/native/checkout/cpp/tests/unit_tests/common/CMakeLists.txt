test_program(commonTest)
target_compile_definitions(commonTest PRIVATE DATA="${PROJECT_SOURCE_DIR}/tests/resources/data")
