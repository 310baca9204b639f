cmake_minimum_required(VERSION 3.25)
project(linfuse_c_example LANGUAGES C)

find_package(linfuse 0.1 REQUIRED)

add_executable(layer layer.c)
target_link_libraries(layer PRIVATE linfuse::linfuse)
