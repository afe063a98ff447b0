add_family(
  delta
  SOURCES binding.cpp op.cpp plan.cpp
  # A token's bits must not depend on which variant of a kernel its strides choose.
  CUDA_FLAGS --fmad=false)
