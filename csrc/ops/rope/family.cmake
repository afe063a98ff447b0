add_family(
  rope
  SOURCES binding.cpp call.cpp checks.cpp locate.cpp ops.cpp plan.cpp primitive.cpp rotary.cpp
          transforms.cpp
  # A rotation has the same bits on every back end, so only the fused multiply-adds that the kernels
  # write out are wanted.
  CUDA_FLAGS --fmad=false)
