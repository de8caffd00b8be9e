set(oldest_nvcc 12.1)  # The first with st.async.

find_program(CMAKE_CUDA_COMPILER NAMES $ENV{CUDACXX} nvcc
             HINTS ENV CUDA_HOME ENV CUDA_PATH PATHS /usr/local/cuda PATH_SUFFIXES bin)
set(nvcc_version 0)
if(CMAKE_CUDA_COMPILER)
  execute_process(COMMAND ${CMAKE_CUDA_COMPILER} --version OUTPUT_VARIABLE banner)
  if(banner MATCHES "release ([0-9.]+)")
    set(nvcc_version ${CMAKE_MATCH_1})
  endif()
endif()
if(nvcc_version VERSION_LESS oldest_nvcc)
  if(NOT FUSED_LSTM_CUDA STREQUAL "AUTO")
    message(FATAL_ERROR "The CUDA module needs nvcc ${oldest_nvcc} or newer; set CUDACXX to one")
  endif()
  message(STATUS "No nvcc ${oldest_nvcc} or newer: building for the CPU only")
  return()
endif()

# By default, the cards that are present and that this nvcc knows; or else sm_90. Each with its PTX.
if(NOT CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
  execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader
                  OUTPUT_VARIABLE cards ERROR_QUIET)
  execute_process(COMMAND ${CMAKE_CUDA_COMPILER} --list-gpu-code OUTPUT_VARIABLE known)
  string(REPLACE "." "" cards "${cards}")
  string(REGEX MATCHALL "[0-9]+" cards "${cards}")
  set(architectures "")
  foreach(card IN LISTS cards)
    if(card GREATER_EQUAL 80 AND known MATCHES "sm_${card}\n")
      list(APPEND architectures ${card})
    endif()
  endforeach()
  list(REMOVE_DUPLICATES architectures)
  if(NOT architectures)
    set(architectures 90)
  endif()
  set(CMAKE_CUDA_ARCHITECTURES ${architectures} CACHE STRING "CUDA architectures")
endif()

enable_language(CUDA)
find_package(CUDAToolkit REQUIRED)
include(sources.cmake)

add_library(gpu STATIC ${cuda_host_sources} ${cuda_kernel_sources})
set_target_properties(gpu PROPERTIES CUDA_STANDARD 20 CUDA_VISIBILITY_PRESET hidden)
target_include_directories(gpu PUBLIC ${PROJECT_SOURCE_DIR})
# The static runtime looks for the driver at its first call, so the module imports without one.
target_link_libraries(gpu PUBLIC core CUDA::cudart_static ${CMAKE_DL_LIBS})

pybind11_add_module(_cuda NO_EXTRAS ${PROJECT_SOURCE_DIR}/csrc/bindings/cuda_module.cpp)
target_link_libraries(_cuda PRIVATE bindings gpu)
# Keeps this copy of the runtime apart from the one that a framework has loaded.
target_link_options(_cuda PRIVATE LINKER:--exclude-libs,ALL)
string(JOIN ", " built_for ${CMAKE_CUDA_ARCHITECTURES})
target_compile_definitions(_cuda PRIVATE FL_CUDA_BUILD="CUDA ${nvcc_version} for ${built_for}")
install(TARGETS _cuda DESTINATION fused_lstm)
