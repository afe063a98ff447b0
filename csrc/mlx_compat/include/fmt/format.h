// MLX's CUDA headers include fmt, which its wheel does not ship. They use it only in a template
// that this project never instantiates, so a declaration is enough.
#pragma once

#include <string>

namespace fmt {
template <typename... Arguments>
std::string format(const char* pattern, const Arguments&... arguments);
}
