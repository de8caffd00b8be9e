# The CUDA back end and its Python module, compiled for the host. emulated.py builds this.
cmake_minimum_required(VERSION 3.24)
project(emulator LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
add_compile_options(-Wall -Wextra -Wno-missing-field-initializers -fno-strict-aliasing
                    -fno-semantic-interposition -fcf-protection=none)

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)
find_package(CUDAToolkit REQUIRED)  # CuTe includes its headers.

cmake_path(SET root NORMALIZE ${CMAKE_CURRENT_SOURCE_DIR}/../..)
include(${root}/cuda/sources.cmake)
set_source_files_properties(${cuda_kernel_sources} PROPERTIES LANGUAGE CXX)
file(GLOB core_sources CONFIGURE_DEPENDS ${root}/csrc/core/*.cpp)

# The twins come first on the path, and so take the place of the real headers.
add_library(twins INTERFACE)
target_include_directories(twins INTERFACE include ${root} ${root}/csrc)

add_library(fragments OBJECT fragments.cpp)
target_include_directories(fragments SYSTEM PRIVATE ${CUTLASS_INCLUDE} ${CUDAToolkit_INCLUDE_DIRS})

add_library(host OBJECT ${core_sources} ${cuda_host_sources} runtime.cpp)
target_link_libraries(host PRIVATE twins)

add_library(fibers OBJECT primitives.cpp scheduler.cpp)
target_link_libraries(fibers PRIVATE twins)
target_compile_options(fibers PRIVATE -O3)

# Two libraries of one name, so that preloading the sanitized one makes the module use it.
foreach(variant plain sanitized)
  add_library(${variant} SHARED ${cuda_kernel_sources} cublas.cpp faults.cpp)
  target_link_libraries(${variant} PRIVATE twins host fibers fragments ${CMAKE_DL_LIBS})
  target_link_options(${variant} PRIVATE LINKER:-Bsymbolic-functions)
  set_target_properties(${variant} PROPERTIES OUTPUT_NAME emulator
                                              LIBRARY_OUTPUT_DIRECTORY ${variant})
endforeach()
set_source_files_properties(cublas.cpp PROPERTIES COMPILE_OPTIONS -O2)
target_compile_options(plain PRIVATE -O1)
# The sanitizer cannot follow the fibers' stacks; `bounds` covers the arrays on them.
target_compile_options(sanitized PRIVATE -Og -g1 -fsanitize=address,alignment,bounds
                                         -fno-sanitize-recover=all --param=asan-stack=0)
target_link_options(sanitized PRIVATE -fsanitize=address,alignment,bounds)

pybind11_add_module(_cuda NO_EXTRAS ${root}/csrc/bindings/cuda_module.cpp
                    ${root}/csrc/bindings/intake.cpp ${root}/csrc/bindings/read.cpp)
target_link_libraries(_cuda PRIVATE twins plain)
target_compile_definitions(_cuda PRIVATE FL_CUDA_BUILD="emulated")
