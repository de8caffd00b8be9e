add_library(cpu STATIC arena.cpp backward.cpp dispatch.cpp embedding.cpp forward.cpp machine.cpp
                       packed.cpp plan.cpp team.cpp)
target_link_libraries(cpu PUBLIC core)

find_package(OpenMP COMPONENTS CXX)
if(OpenMP_CXX_FOUND)
  target_link_libraries(cpu PRIVATE OpenMP::OpenMP_CXX)
endif()

# Compiles the one kernel source for a target. Only these objects get instruction-set flags.
function(add_target name)
  add_library(${name} OBJECT kernels/target.cpp)
  target_link_libraries(${name} PRIVATE core)
  target_compile_definitions(${name} PRIVATE FL_TARGET=${name})
  target_compile_options(${name} PRIVATE -ffp-contract=fast -fno-exceptions ${ARGN})
  target_sources(cpu PRIVATE $<TARGET_OBJECTS:${name}>)
endfunction()

if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64)$")
  set(avx2 -mavx2 -mfma -mf16c)
  add_target(baseline)
  add_target(avx2 ${avx2})
  add_target(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64)$")
  add_target(neon)
else()
  add_target(baseline)
endif()
