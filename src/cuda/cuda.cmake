target_sources(linfuse PRIVATE src/cuda/absent.cpp)
target_compile_definitions(linfuse PRIVATE LINFUSE_CUDA_BUILD="none")
