# Laid out as TensorRT-LLM's tests are, so that the shipped suite.yaml can run on it. `thop` is absent on purpose.
find_package(GTest REQUIRED)
set(MPI_CXX_SKIP_MPICXX ON)
find_package(MPI REQUIRED)
include(GoogleTest)
add_custom_target(google-tests)

function(test_program name)
  add_executable(${name} EXCLUDE_FROM_ALL ${name}.cpp)
  target_link_libraries(${name} GTest::gtest_main)
  gtest_discover_tests(${name} DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60)
  add_dependencies(google-tests ${name})
endfunction()

foreach(group common runtime batch_manager executor kernels multi_gpu)
  add_subdirectory(unit_tests/${group})
endforeach()
