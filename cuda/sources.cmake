# Shared with the emulator, which compiles the same files for the host.
set(cuda_host_sources backend.cpp backward.cpp context.cpp forward.cpp layer.cpp plan.cpp
                      products.cpp tape.cpp trial.cpp)
set(cuda_kernel_sources
    persistent/float32.cu persistent/tf32.cu persistent/float16.cu persistent/bfloat16.cu
    persistent/launch.cu biases.cu embedding.cu input.cu marks.cu matrix.cu single_step.cu steps.cu
    table_gradient.cu trial_kernels.cu)
list(TRANSFORM cuda_host_sources PREPEND ${CMAKE_CURRENT_LIST_DIR}/)
list(TRANSFORM cuda_kernel_sources PREPEND ${CMAKE_CURRENT_LIST_DIR}/)
