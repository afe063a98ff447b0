# Builds the CUDA back end if there is a working nvcc, or if MLX_FUSED_CUDA is ON.

if(MLX_FUSED_CUDA STREQUAL "AUTO")
  if(NOT CMAKE_CUDA_COMPILER AND NOT DEFINED ENV{CUDACXX})
    # The toolkit's installer does not put nvcc on the PATH.
    find_program(NVCC nvcc PATHS ENV CUDA_HOME /usr/local/cuda PATH_SUFFIXES bin)
    if(NVCC)
      set(ENV{CUDACXX} "${NVCC}")
    endif()
  endif()
  include(CheckLanguage)
  check_language(CUDA)
  if(NOT CMAKE_CUDA_COMPILER)
    message(STATUS "No working nvcc: building without CUDA")
    return()
  endif()
endif()

if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
  execute_process(COMMAND nvidia-smi -L RESULT_VARIABLE no_gpu OUTPUT_QUIET ERROR_QUIET)
  if(no_gpu)
    # Machine code for Ampere, Ada and Hopper, and PTX that the driver compiles for older and newer
    # GPUs.
    set(CMAKE_CUDA_ARCHITECTURES 75-virtual 80 90-real)
  else()
    set(CMAKE_CUDA_ARCHITECTURES native)
  endif()
endif()
enable_language(CUDA)

if(CMAKE_CUDA_COMPILER_VERSION VERSION_LESS 12)
  set(too_old "MLX needs CUDA 12 or later, but nvcc is ${CMAKE_CUDA_COMPILER_VERSION}")
  if(NOT MLX_FUSED_CUDA STREQUAL "AUTO")
    message(FATAL_ERROR "${too_old}")
  endif()
  message(WARNING "${too_old}: building without CUDA")
  return()
endif()

family_kernels(cuda_sources cu)
add_library(cuda_backend MODULE csrc/backend/cuda.cpp ${cuda_sources})
set_target_properties(
  cuda_backend PROPERTIES OUTPUT_NAME mlx_fused_cuda CUDA_STANDARD 17 CUDA_VISIBILITY_PRESET hidden
                          CUDA_RUNTIME_LIBRARY Static)
target_link_libraries(cuda_backend PRIVATE project_options mlx_fused::mlx)
target_include_directories(cuda_backend SYSTEM PRIVATE csrc/mlx_compat/include
                                                       ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
target_compile_options(cuda_backend PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:--threads=0>)
install(TARGETS cuda_backend LIBRARY DESTINATION mlx_fused)
set(HAS_CUDA True)
