add_family(blocks SOURCES binding.cpp plan.cpp primitive.cpp)
