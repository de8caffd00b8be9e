cmake_minimum_required(VERSION 3.24)
project(fused_lstm LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wno-missing-field-initializers>")

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)

add_library(core STATIC csrc/core/indices.cpp csrc/core/overlap.cpp csrc/core/validate.cpp
                        csrc/core/view.cpp)
target_include_directories(core PUBLIC csrc)

add_library(bindings STATIC csrc/bindings/intake.cpp csrc/bindings/read.cpp)
target_link_libraries(bindings PUBLIC core pybind11::pybind11 Python::Module)

add_subdirectory(csrc/cpu)
pybind11_add_module(_cpu NO_EXTRAS csrc/bindings/cpu_module.cpp csrc/bindings/xla_handler.cpp)
target_link_libraries(_cpu PRIVATE bindings cpu)
install(TARGETS _cpu DESTINATION fused_lstm)

set(FUSED_LSTM_CUDA AUTO CACHE STRING "Build the CUDA module: ON, OFF, or AUTO if nvcc is found")
if(FUSED_LSTM_CUDA)
  add_subdirectory(cuda)
endif()
