# Two ways for a binary to be missing: google-tests does not build it, or nothing does.
add_executable(forgottenTest EXCLUDE_FROM_ALL ../runtime/runtimeTest.cpp)
gtest_discover_tests(forgottenTest DISCOVERY_MODE PRE_TEST)
add_test(NAME absentTest COMMAND ${CMAKE_CURRENT_BINARY_DIR}/absentTest)
