# userBufferTest is absent on purpose.
test_program(mpiUtilsTest)
target_link_libraries(mpiUtilsTest MPI::MPI_CXX)
