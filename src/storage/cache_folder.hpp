// Where the disk cache is, and whether to believe it.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "opkiln/error.hpp"

namespace opkiln {

inline constexpr std::string_view artifact_extension = ".oka";
inline constexpr std::string_view tuning_extension = ".okt";

/// Holds the artifacts. Empty if no variable says where it is.
std::string cache_folder();
/// Inside the cache's folder, and empty if that is.
std::string tuning_folder();

/// Refuses a file or folder that other users than this one and root could have written, since what
/// the cache holds is run as code. One that does not exist passes.
Status check_private(const std::string& path);
/// The same for a folder about to be read; says once on standard error why it is passed over.
bool is_trusted_folder(const std::string& folder);
/// Throws Error(io) where that would say no.
void require_private_folder(const std::string& folder);
/// The same, once it has created the folder if need be.
void make_private_folder(const std::string& folder);

/// For a file about to be written. It removes a link or a file that is not private, as a
/// replacement would follow the one and take its mode from the other.
std::string cleared_of_foreign(std::string path);

/// In order. Empty if the folder cannot be read.
std::vector<std::string> names_in(const std::string& folder);

}  // namespace opkiln
