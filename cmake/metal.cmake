# Builds the Metal back end. With Xcode's Metal compiler the shaders become a .metallib. Without it
# they are only embedded as source, which MLX compiles at first use.

set(shaders "${CMAKE_CURRENT_BINARY_DIR}/shaders")
file(GLOB_RECURSE shader_sources CONFIGURE_DEPENDS kernels/*.h kernels/*.metal)
add_custom_command(
  OUTPUT "${shaders}/mlx_fused.metal" "${shaders}/mlx_fused_shaders.h"
  COMMAND "${Python_EXECUTABLE}" "${PROJECT_SOURCE_DIR}/cmake/bundle_shaders.py"
          "${PROJECT_SOURCE_DIR}" "${shaders}"
  DEPENDS cmake/bundle_shaders.py ${shader_sources}
  VERBATIM)
add_custom_target(shader_bundle DEPENDS "${shaders}/mlx_fused.metal"
                                        "${shaders}/mlx_fused_shaders.h")

add_dependencies(_ext shader_bundle)
target_sources(_ext PRIVATE csrc/backend/metal.cpp csrc/backend/metal_shaders.cpp)
target_include_directories(_ext PRIVATE "${shaders}")
target_compile_definitions(_ext PRIVATE MLX_FUSED_METAL)
# metal-cpp reaches Metal through the Objective-C runtime, and libmlx brings the frameworks.
target_link_libraries(_ext PRIVATE objc)

if(NOT MLX_FUSED_METALLIB)
  return()
endif()

# The shaders need bfloat, from Metal 3.1, and IEEE arithmetic.
set(metal xcrun -sdk macosx metal "-mmacosx-version-min=${CMAKE_OSX_DEPLOYMENT_TARGET}")
set(metal_flags -std=metal3.1 -fno-fast-math -Wall -Wextra)

# Since Xcode 26, xcrun finds a `metal` that only says to download the real one. So compile a file.
if(NOT EXISTS "${shaders}/probe.air")
  file(WRITE "${shaders}/probe.metal" "[[kernel]] void probe() {}\n")
  execute_process(
    COMMAND ${metal} ${metal_flags} -c "${shaders}/probe.metal" -o "${shaders}/probe.air"
    RESULT_VARIABLE no_compiler
    OUTPUT_QUIET
    ERROR_VARIABLE why)
endif()
if(no_compiler)
  set(hint "Install Xcode, then run: xcodebuild -downloadComponent MetalToolchain")
  if(NOT MLX_FUSED_METALLIB STREQUAL "AUTO")
    message(FATAL_ERROR "There is no Metal compiler. ${hint}\n${why}")
  endif()
  message(STATUS "No Metal compiler: the shaders will be compiled at first use. ${hint}")
  return()
endif()

add_custom_command(
  OUTPUT "${shaders}/mlx_fused.metallib"
  COMMAND ${metal} ${metal_flags} -c "${shaders}/mlx_fused.metal" -o "${shaders}/mlx_fused.air"
  COMMAND ${metal} "${shaders}/mlx_fused.air" -o "${shaders}/mlx_fused.metallib"
  DEPENDS shader_bundle "${shaders}/mlx_fused.metal"
  VERBATIM)
add_custom_target(metallib ALL DEPENDS "${shaders}/mlx_fused.metallib")
install(FILES "${shaders}/mlx_fused.metallib" DESTINATION mlx_fused)
set(HAS_METALLIB True)
