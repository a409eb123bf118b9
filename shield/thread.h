// A traced thread that is stopped in a system call: its registers and its memory.
#pragma once

#include <sys/types.h>
#include <sys/user.h>

#include <array>
#include <cstdint>
#include <string>
#include <string_view>

namespace gradaudit::shield {

using Arguments = std::array<std::uint64_t, 6>;

struct Call {
  std::int64_t number = 0;
  Arguments arguments{};
};

// The only kind of call that a shielded process may make, as seccomp names it.
std::uint32_t architecture();

class Thread {
 public:
  explicit Thread(pid_t id);

  pid_t id() const { return id_; }

  // As the call begins.
  Call call() const;
  void replace(const Call& call);
  void skip(std::int64_t result);

  // As it ends. Callers rely on the kernel to keep the registers that held the arguments.
  std::int64_t result() const;
  void put_back(const Arguments& arguments);
  void start_again(const Call& call);

  std::string read(std::uint64_t address, std::size_t size) const;
  std::string read_path(std::uint64_t address) const;
  void write(std::uint64_t address, std::string_view bytes) const;

  // The path of an open file, or of the working directory for AT_FDCWD.
  std::string path_of(int descriptor) const;

 private:
  void set_arguments(const Arguments& arguments);
  void set_number(std::int64_t number);
  void store();

  pid_t id_;
  user_regs_struct registers_{};
};

}  // namespace gradaudit::shield
