add_family(router SOURCES binding.cpp op.cpp)
