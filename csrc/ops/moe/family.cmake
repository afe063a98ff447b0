add_family(
  moe
  SOURCES binding.cpp ops.cpp plan.cpp
  # A token's bits must not depend on which variant of a kernel its strides choose.
  CUDA_FLAGS --fmad=false)
