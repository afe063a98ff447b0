#pragma once

#include <cstdint>
#include <cstring>
#include <fstream>
#include <string>

namespace mlx_fused {

// What is wrong with a .metallib file, as far as its header tells, or nothing. Metal's own loader
// is not documented to survive a truncated file.
inline std::string metallib_fault(const std::string& path) {
  if (!path.ends_with(".metallib")) {
    return "its name does not end in .metallib";
  }
  std::ifstream file(path, std::ios::binary | std::ios::ate);
  if (!file) {
    return "the file is missing or unreadable";
  }
  const uint64_t size = uint64_t(file.tellg());
  struct {
    char magic[4];
    char versions[12];
    uint64_t size;
  } header = {};
  file.seekg(0).read(reinterpret_cast<char*>(&header), sizeof header);
  if (std::memcmp(header.magic, "\xcb\xfe\xba\xbe", 4) == 0) {
    return "";  // An archive of libraries for several GPUs, which has another header.
  }
  if (!file || std::memcmp(header.magic, "MTLB", 4) != 0) {
    return "the file is damaged, or is not a Metal library";
  }
  if (size < header.size) {
    return "the file is damaged: it has " + std::to_string(size) + " of its " +
        std::to_string(header.size) + " bytes";
  }
  return "";
}

}  // namespace mlx_fused
