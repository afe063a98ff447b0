# Finds the MLX wheel of the building Python, and defines the target mlx_fused::mlx.
#
# MLX's own CMake package is not used. On macOS it names the frameworks of the Xcode that built it,
# and with CUDA it asks for cuDNN's headers, which no kernel here needs.

if(NOT MLX_ROOT)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c "import mlx; print(';'.join(mlx.__path__))"
    OUTPUT_VARIABLE mlx_folders
    OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  foreach(folder IN LISTS mlx_folders)
    if(NOT MLX_ROOT AND EXISTS "${folder}/include/mlx/version.h")
      set(MLX_ROOT "${folder}")
    endif()
  endforeach()
endif()

set(MLX_LIBRARY "${MLX_ROOT}/lib/libmlx${CMAKE_SHARED_LIBRARY_SUFFIX}")
if(NOT EXISTS "${MLX_ROOT}/include/mlx/version.h" OR NOT EXISTS "${MLX_LIBRARY}")
  message(
    FATAL_ERROR
      "MLX's headers and library were not found for ${Python_EXECUTABLE}. They come with its back "
      "end: install what `python cmake/requirements.py --build` prints, or let pip do so by "
      "leaving out --no-build-isolation.")
endif()

file(STRINGS "${MLX_ROOT}/include/mlx/version.h" MLX_VERSION
     REGEX "define MLX_VERSION_(MAJOR|MINOR|PATCH) ")
list(TRANSFORM MLX_VERSION REPLACE ".* " "")
list(JOIN MLX_VERSION "." MLX_VERSION)
message(STATUS "MLX ${MLX_VERSION}: ${MLX_ROOT}")

# A wheel requires the version that was asked for, so it has to be built against that one.
if(SKBUILD)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" "${CMAKE_CURRENT_LIST_DIR}/requirements.py"
    OUTPUT_VARIABLE wanted
    OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
  if(NOT MLX_VERSION STREQUAL wanted)
    message(
      FATAL_ERROR
        "This build is for MLX ${wanted}, but MLX ${MLX_VERSION} was found. Set "
        "MLX_FUSED_MLX=${MLX_VERSION} to build for that one, or leave out --no-build-isolation.")
  endif()
endif()

add_library(mlx_fused::mlx SHARED IMPORTED)
set_target_properties(mlx_fused::mlx PROPERTIES IMPORTED_LOCATION "${MLX_LIBRARY}")
target_include_directories(mlx_fused::mlx INTERFACE "${MLX_ROOT}/include")
if(APPLE)
  target_include_directories(mlx_fused::mlx INTERFACE "${MLX_ROOT}/include/metal_cpp")
endif()

# libmlx is never bundled. It is found beside the package, and Python has loaded it already.
# Linking with the final rpath spares the install an edit that would break a Mac's code signature.
set(CMAKE_BUILD_WITH_INSTALL_RPATH ON)
if(APPLE)
  set(CMAKE_INSTALL_RPATH "@loader_path/../mlx/lib")
else()
  set(CMAKE_INSTALL_RPATH "$ORIGIN/../mlx/lib")
endif()
