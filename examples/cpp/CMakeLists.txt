cmake_minimum_required(VERSION 3.25)
project(linfuse_cpp_example LANGUAGES CXX)

find_package(linfuse 0.1 REQUIRED)
find_package(CUDAToolkit QUIET)

add_executable(serve_adapters serve_adapters.cpp)
target_link_libraries(serve_adapters PRIVATE linfuse::linfuse)
if(CUDAToolkit_FOUND)
  target_link_libraries(serve_adapters PRIVATE CUDA::cudart_static)
  target_compile_definitions(serve_adapters PRIVATE WITH_CUDA)
endif()
