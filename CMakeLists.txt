cmake_minimum_required(VERSION 3.25)

# Both have to be set before project(). MLX has no Intel slice, even where Python is universal.
if(CMAKE_HOST_APPLE OR CMAKE_SYSTEM_NAME STREQUAL "Darwin")
  set(CMAKE_OSX_DEPLOYMENT_TARGET 14.0 CACHE STRING "The oldest macOS to run on")
  set(CMAKE_OSX_ARCHITECTURES arm64 CACHE STRING "" FORCE)
endif()

project(mlx_fused LANGUAGES CXX)

set(MLX_FUSED_CUDA AUTO CACHE STRING "Build the CUDA back end: AUTO, ON or OFF")
set(MLX_FUSED_METALLIB AUTO CACHE STRING "Precompile the Metal shaders: AUTO, ON or OFF")

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

# MLX's classes and nanobind's internals are laid out differently without it.
add_compile_definitions(NDEBUG)

find_package(Threads REQUIRED)
find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(
  COMMAND "${Python_EXECUTABLE}" -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT
  OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)
include(cmake/mlx.cmake)

add_library(project_options INTERFACE)
target_include_directories(project_options INTERFACE "${PROJECT_SOURCE_DIR}"
                                                     "${PROJECT_BINARY_DIR}/generated")
# The kernels write out each fused multiply-add that they want.
target_compile_options(project_options
                       INTERFACE $<$<COMPILE_LANGUAGE:CXX>:-Wall -Wextra -ffp-contract=off>)

# A new rule needs no entry here.
file(GLOB_RECURSE accelerate_sources CONFIGURE_DEPENDS csrc/accelerate/*.cpp)

# NB_DOMAIN mlx lets mx.array cross between MLX's module and this one.
nanobind_add_module(
  _ext NB_STATIC NB_DOMAIN mlx NB_SUPPRESS_WARNINGS NOMINSIZE
  ${accelerate_sources}
  csrc/backend/backend.cpp
  csrc/backend/cpu.cpp
  csrc/backend/threads.cpp
  csrc/mlx_compat/graph.cpp
  csrc/mlx_compat/rms_norm.cpp
  csrc/mlx_compat/term.cpp
  csrc/module.cpp
  csrc/paged/checks.cpp
  csrc/paged/ordering.cpp
  csrc/paged/overlap.cpp
  csrc/paged/pool.cpp)
target_link_libraries(_ext PRIVATE project_options mlx_fused::mlx Threads::Threads ${CMAKE_DL_LIBS})
install(TARGETS _ext LIBRARY DESTINATION mlx_fused)

set(HAS_CUDA False)
set(HAS_METALLIB False)
include(cmake/families.cmake)
include(cmake/cpu.cmake)
if(APPLE)
  include(cmake/metal.cmake)
elseif(MLX_FUSED_CUDA)
  include(cmake/cuda.cmake)
endif()

configure_file(cmake/_build.py.in _build.py @ONLY)
install(FILES "${CMAKE_CURRENT_BINARY_DIR}/_build.py" DESTINATION mlx_fused)
