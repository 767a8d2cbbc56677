# The expert driver on top of PEER_SOURCE, which is ggml or all of llama.cpp. build.py sets the options.
cmake_minimum_required(VERSION 3.18)
project(peer C CXX)

add_subdirectory(${PEER_SOURCE} ggml)
add_executable(experts experts.cpp)
target_compile_features(experts PRIVATE cxx_std_20)
target_link_libraries(experts PRIVATE ggml)
set_target_properties(experts PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${CMAKE_BINARY_DIR}/bin)
