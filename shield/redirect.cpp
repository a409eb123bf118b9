#include "shield/redirect.h"

#include <fcntl.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/un.h>
#include <unistd.h>

#include <climits>
#include <filesystem>
#include <mutex>

#include "shield/calls.h"
#include "shield/error.h"

namespace gradaudit::shield {
namespace {

constexpr std::size_t kFamilyBytes = offsetof(sockaddr_un, sun_path);

class Redirector {
 public:
  Redirector(const Thread& thread, const Overlay& overlay)
      : thread_(thread), overlay_(overlay), call_(thread.call()), operands_(operands_of(call_)) {}

  Redirection run() {
    if (call_.number == SYS_getcwd) {
      tell_working_directory();
    } else if (operands_[0].access > Access::kRead || overlay_.has_changes()) {
      const std::scoped_lock lock(overlay_);
      if (call_.number == SYS_bind || call_.number == SYS_connect) {
        move_socket();
      } else {
        if (operands_.size() == 2 && operands_[0].access == Access::kRemove) check_rename();
        for (const Operand& operand : operands_) move_file(operand);
      }
    }
    return redirection_;
  }

 private:
  std::string path_of(const Operand& operand) const {
    const bool has_path = operand.path != kNoArgument && call_.arguments[operand.path] != 0;
    return has_path ? thread_.read_path(call_.arguments[operand.path]) : "";
  }

  int folder_of(const Operand& operand) const {
    return operand.folder == kNoArgument ? AT_FDCWD
                                         : static_cast<int>(call_.arguments[operand.folder]);
  }

  Lookup find(const Operand& operand, const std::string& path) const {
    const std::string start =
        path.starts_with('/') ? "" : thread_.path_of(folder_of(operand)) + "/";
    if (!(start + path).starts_with('/')) fail(ENOTDIR);
    const bool must_be_folder = path.ends_with('/') || path.ends_with("/.");
    const bool follows =
        operand.follows_link || (must_be_folder && operand.access <= Access::kRead);
    return overlay_.find(start + path, follows, thread_.id());
  }

  void move_file(const Operand& operand) {
    const std::string path = path_of(operand);
    if (path.empty()) {
      if (operand.access == Access::kChange && operand.folder != kNoArgument) spare_open(operand);
      return;
    }
    Lookup lookup = find(operand, path);
    if (auto place = overlay_.prepare(lookup, operand.access)) {
      if (path.ends_with('/')) *place += '/';
      if (place->size() >= PATH_MAX) fail(ENAMETOOLONG);
      redirection_.buffers[operand.path] = *place + '\0';
    }
  }

  // A file that is open only for reading is still the user's, and its mode and times must stay.
  void spare_open(const Operand& operand) {
    const std::string place = thread_.path_of(folder_of(operand));
    if (!place.starts_with('/') || overlay_.name_of(place)) return;
    if (overlay_.find(place, false, thread_.id()).chain.back().owner != Entry::Owner::kExempt) {
      redirection_.result = call_.number == SYS_linkat ? -EXDEV : 0;
    }
  }

  // Stubs must not leave the store. Callers copy after EXDEV, as between any two disks.
  void check_rename() const {
    Lookup source = find(operands_[0], path_of(operands_[0]));
    const auto target = find(operands_[1], path_of(operands_[1])).chain.back();
    const Entry& entry = source.chain.back();
    if (target.owner != Entry::Owner::kExempt || entry.owner == Entry::Owner::kExempt) return;
    if (S_ISDIR(entry.mode)) fail(EXDEV);
    overlay_.prepare(source, Access::kChange);
  }

  void move_socket() {
    const std::size_t size = static_cast<socklen_t>(call_.arguments[2]);
    if (size <= kFamilyBytes || size > sizeof(sockaddr_un)) return;
    const std::string bytes = thread_.read(call_.arguments[1], size);
    sa_family_t family = 0;
    bytes.copy(reinterpret_cast<char*>(&family), sizeof family);
    const std::string path = &bytes[kFamilyBytes];
    if (family != AF_UNIX || path.empty()) return;
    Lookup lookup = find(operands_[0], path);
    if (const auto place = overlay_.prepare(lookup, operands_[0].access)) {
      redirection_.buffers[1] = bytes.substr(0, kFamilyBytes) + shortened(*place);
      redirection_.numbers[2] = redirection_.buffers[1].size();
    }
  }

  // A socket's path has room for about a hundred bytes. The folder stays open for good.
  static std::string shortened(const std::filesystem::path& place) {
    if (place.native().size() < sizeof(sockaddr_un) - kFamilyBytes) return place;
    static std::map<std::string, int> folders;
    const std::string folder = place.parent_path();
    if (!folders.contains(folder)) folders[folder] = checked(open(folder.c_str(), O_PATH));
    return "/proc/" + std::to_string(getpid()) + "/fd/" + std::to_string(folders[folder]) + "/" +
           place.filename().string();
  }

  void tell_working_directory() {
    const auto name = overlay_.name_of(thread_.path_of(AT_FDCWD));
    if (!name) return;
    if (name->size() >= call_.arguments[1]) fail(ERANGE);
    thread_.write(call_.arguments[0], *name + '\0');
    redirection_.result = name->size() + 1;
  }

  const Thread& thread_;
  const Overlay& overlay_;
  Call call_;
  std::vector<Operand> operands_;
  Redirection redirection_;
};

}  // namespace

Redirection redirect(const Thread& thread, const Overlay& overlay) {
  try {
    return Redirector(thread, overlay).run();
  } catch (const std::system_error& error) {
    return {.result = -(error.code() ? error.code().value() : EIO)};
  }
}

}  // namespace gradaudit::shield
