# Finds the op families. Each folder in csrc/ops has a family.cmake that calls add_family, and a
# folder of the same name in kernels, with kernels.cpp, kernels.cu and kernels.metal.

function(add_family name)
  cmake_parse_arguments(PARSE_ARGV 1 own "" "" "SOURCES;CUDA_FLAGS")
  list(TRANSFORM own_SOURCES PREPEND csrc/ops/${name}/)
  target_sources(_ext PRIVATE ${own_SOURCES})
  set_source_files_properties(kernels/${name}/kernels.cu PROPERTIES COMPILE_OPTIONS
                                                                    "${own_CUDA_FLAGS}")
  set(FAMILIES ${FAMILIES} ${name} PARENT_SCOPE)
endfunction()

# One file of kernels for each family.
function(family_kernels variable extension)
  list(TRANSFORM FAMILIES REPLACE ".+" "kernels/\\0/kernels.${extension}" OUTPUT_VARIABLE files)
  set(${variable} ${files} PARENT_SCOPE)
endfunction()

file(GLOB family_files CONFIGURE_DEPENDS csrc/ops/*/family.cmake)
foreach(file IN LISTS family_files)
  include("${file}")
endforeach()

list(JOIN FAMILIES ", with) X(" calls)
file(CONFIGURE OUTPUT generated/mlx_fused_families.h
     CONTENT "#define MF_FOR_EACH_FAMILY(X, with) X(${calls}, with)\n")
