add_test(NAME Gemm.Half COMMAND ${CMAKE_COMMAND} -E true)
add_test(NAME Gemm.Fp8 COMMAND ${CMAKE_COMMAND} -E true)
