add_family(
  attention
  SOURCES binding.cpp call.cpp passes.cpp plan.cpp primitive.cpp
  # The batch chooses the kernel's shape, and every shape has to give a sequence the same bits.
  CUDA_FLAGS --fmad=false)
