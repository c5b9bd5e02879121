cmake_minimum_required(VERSION 3.21)
project(miniature CXX)
enable_testing()
add_subdirectory(tests)
