# Compiles the CPU kernels once for each instruction set of the target.

function(add_cpu_kernels name)
  family_kernels(sources cpp)
  add_library(cpu_${name} OBJECT ${sources})
  target_link_libraries(cpu_${name} PRIVATE project_options)
  target_compile_definitions(cpu_${name} PRIVATE MLX_FUSED_CPU_ENTRIES=${name}_entries)
  target_compile_options(cpu_${name} PRIVATE -O3 ${ARGN})
  target_link_libraries(_ext PRIVATE cpu_${name})
endfunction()

include(CheckCXXSymbolExists)
check_cxx_symbol_exists(__x86_64__ "" TARGET_IS_X86)

add_cpu_kernels(baseline)
if(TARGET_IS_X86)
  set(avx2 -mavx2 -mfma -mf16c)
  add_cpu_kernels(avx2 ${avx2})
  add_cpu_kernels(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
endif()
