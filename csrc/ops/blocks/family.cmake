add_family(blocks SOURCES binding.cpp gather.cpp plan.cpp primitive.cpp)
