// Refusals. Each reads "[op] argument must ..., but got ...".
#pragma once

#include <sstream>
#include <stdexcept>
#include <string>

#include "mlx/array.h"
#include "mlx/utils.h"

namespace mlx_fused {

namespace mx = mlx::core;

template <typename... Pieces>
std::string message(const char* op, const Pieces&... pieces) {
  std::ostringstream text;
  ((text << '[' << op << "] ") << ... << pieces) << '.';
  return text.str();
}

// Reaches Python as a ValueError.
template <typename... Pieces>
[[noreturn, gnu::cold, gnu::noinline]] void refuse(const char* op, const Pieces&... pieces) {
  throw std::invalid_argument(message(op, pieces...));
}

}  // namespace mlx_fused
