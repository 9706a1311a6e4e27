cmake_minimum_required(VERSION 3.22)
project(o3d_lepard_example CXX)

find_package(o3d_lepard REQUIRED HINTS ${CMAKE_CURRENT_SOURCE_DIR})

add_executable(example example.cpp)
target_link_libraries(example PRIVATE o3d_lepard::o3d_lepard)
