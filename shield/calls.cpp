#include "shield/calls.h"

#include <fcntl.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/prctl.h>
#include <sys/syscall.h>

#include <cstddef>

#include "shield/error.h"

namespace gradaudit::shield {
namespace {

using enum Access;

// Calls from 424 on have one number on all machines, and older headers lack their names.
constexpr int kIoUringSetup = 425;
constexpr int kOpenAt2 = 437;
constexpr int kAccessAt2 = 439;
constexpr int kFirstUnknown = 452;

Operand target(int path, Access access) {
  return {kNoArgument, path, access, true};
}
Operand itself(int path, Access access) {
  return {kNoArgument, path, access, false};
}
Operand target_at(int folder, Access access) {
  return {folder, folder + 1, access, true};
}
Operand itself_at(int folder, Access access) {
  return {folder, folder + 1, access, false};
}

Operand flagged_at(Access access, std::uint64_t flags) {
  return {0, 1, access, (flags & AT_SYMLINK_NOFOLLOW) == 0};
}

Operand opened(int folder, int path, std::uint64_t flags) {
  const bool must_be_new = (flags & O_CREAT) != 0 && (flags & O_EXCL) != 0;
  Access access = (flags & O_CREAT) != 0 ? kCreate : kRead;
  if (!must_be_new && (flags & O_ACCMODE) != O_RDONLY) access = kWrite;
  if (!must_be_new && (flags & O_TRUNC) != 0) access = kOverwrite;
  return {folder, path, access, !must_be_new && (flags & O_NOFOLLOW) == 0};
}

}  // namespace

std::vector<Operand> operands_of(const Call& call) {
  const Arguments& given = call.arguments;
  // clang-format off
  switch (call.number) {
#if defined(__x86_64__)
    case SYS_open: return {opened(kNoArgument, 0, given[1])};
    case SYS_creat: return {target(0, kOverwrite)};
    case SYS_stat: case SYS_access: return {target(0, kLook)};
    case SYS_lstat: case SYS_readlink: return {itself(0, kLook)};
    case SYS_mkdir: case SYS_mknod: return {itself(0, kCreate)};
    case SYS_symlink: return {itself(1, kCreate)};
    case SYS_link: return {itself(0, kChange), itself(1, kCreate)};
    case SYS_unlink: case SYS_rmdir: return {itself(0, kRemove)};
    case SYS_rename: return {itself(0, kRemove), itself(1, kRemove)};
    case SYS_chmod: case SYS_chown: case SYS_utime: case SYS_utimes: return {target(0, kChange)};
    case SYS_lchown: return {itself(0, kChange)};
    case SYS_futimesat: return {target_at(0, kChange)};
#endif
    case SYS_openat: return {opened(0, 1, given[2])};
    case SYS_newfstatat: case kAccessAt2: return {flagged_at(kLook, given[3])};
    case SYS_statx: return {flagged_at(kLook, given[2])};
    case SYS_execveat: return {flagged_at(kLook, given[4])};
    case SYS_faccessat: return {target_at(0, kLook)};
    case SYS_readlinkat: return {itself_at(0, kLook)};
    case SYS_execve: case SYS_chdir: case SYS_statfs: case SYS_getxattr: case SYS_listxattr:
      return {target(0, kLook)};
    case SYS_lgetxattr: case SYS_llistxattr: return {itself(0, kLook)};
    case SYS_inotify_add_watch: case SYS_connect: return {target(1, kLook)};
    case SYS_bind: return {itself(1, kCreate)};
    case SYS_mkdirat: case SYS_mknodat: return {itself_at(0, kCreate)};
    case SYS_symlinkat: return {itself_at(1, kCreate)};
    case SYS_linkat:
      return {{0, 1, kChange, (given[4] & AT_SYMLINK_FOLLOW) != 0}, itself_at(2, kCreate)};
    case SYS_unlinkat: return {itself_at(0, kRemove)};
    case SYS_renameat: case SYS_renameat2: return {itself_at(0, kRemove), itself_at(2, kRemove)};
    case SYS_fchmodat: return {target_at(0, kChange)};
    case SYS_fchownat: return {flagged_at(kChange, given[4])};
    case SYS_utimensat: return {flagged_at(kChange, given[3])};
    case SYS_truncate: case SYS_setxattr: case SYS_removexattr: return {target(0, kChange)};
    case SYS_lsetxattr: case SYS_lremovexattr: return {itself(0, kChange)};
    case SYS_fchmod: case SYS_fchown: case SYS_fsetxattr: case SYS_fremovexattr:
      return {{0, kNoArgument, kChange}};
    default: return {};
  }
  // clang-format on
}

void install_filter() {
  // Other ways to a file look as they do on an old kernel, so libraries do without them.
  constexpr std::uint32_t kMissing = SECCOMP_RET_ERRNO | ENOSYS;
  std::vector<sock_filter> program;
  const auto load = [&](std::uint32_t offset) {
    program.push_back(BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offset));
  };
  const auto rule = [&](std::uint16_t test, std::uint32_t value, std::uint32_t action) {
    program.push_back(BPF_JUMP(BPF_JMP | BPF_K | test, value, 0, 1));
    program.push_back(BPF_STMT(BPF_RET | BPF_K, action));
  };
  load(offsetof(seccomp_data, arch));
  program.push_back(BPF_JUMP(BPF_JMP | BPF_K | BPF_JEQ, architecture(), 1, 0));
  program.push_back(BPF_STMT(BPF_RET | BPF_K, kMissing));
  load(offsetof(seccomp_data, nr));
  rule(BPF_JGE, kFirstUnknown, kMissing);
  for (const int number : {kIoUringSetup, kOpenAt2, SYS_open_by_handle_at}) {
    rule(BPF_JEQ, number, kMissing);
  }
  for (int number = 0; number < kFirstUnknown; ++number) {
    if (number == SYS_getcwd || !operands_of({number}).empty()) {
      rule(BPF_JEQ, number, SECCOMP_RET_TRACE);
    }
  }
  program.push_back(BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW));
  const sock_fprog filter{static_cast<std::uint16_t>(program.size()), program.data()};
  checked(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0), "prctl");
  checked(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter), "seccomp");
}

}  // namespace gradaudit::shield
