#include "shield/thread.h"

#include <elf.h>
#include <fcntl.h>
#include <linux/audit.h>
#include <sys/ptrace.h>
#include <sys/uio.h>

#include <climits>
#include <filesystem>

#include "shield/error.h"

namespace gradaudit::shield {
namespace {

#if defined(__x86_64__)
constexpr std::uint32_t kArchitecture = AUDIT_ARCH_X86_64;
constexpr int kInstructionBytes = 2;
auto& number_in(auto& r) {
  return r.orig_rax;
}
auto& next_number_in(auto& r) {
  return r.rax;
}
auto& result_in(auto& r) {
  return r.rax;
}
auto& instruction_in(auto& r) {
  return r.rip;
}
auto arguments_in(auto& r) {
  return std::array{&r.rdi, &r.rsi, &r.rdx, &r.r10, &r.r8, &r.r9};
}
#elif defined(__aarch64__)
constexpr std::uint32_t kArchitecture = AUDIT_ARCH_AARCH64;
constexpr int kInstructionBytes = 4;
auto& number_in(auto& r) {
  return r.regs[8];
}
auto& next_number_in(auto& r) {
  return r.regs[8];
}
auto& result_in(auto& r) {
  return r.regs[0];
}
auto& instruction_in(auto& r) {
  return r.pc;
}
auto arguments_in(auto& r) {
  return std::array{r.regs, r.regs + 1, r.regs + 2, r.regs + 3, r.regs + 4, r.regs + 5};
}
#else
#error "The shield knows the registers of x86-64 and AArch64."
#endif

constexpr std::uint64_t kPage = 4096;

iovec theirs(std::uint64_t address, std::size_t size) {
  return {reinterpret_cast<void*>(address), size};  // NOLINT(performance-no-int-to-ptr)
}

}  // namespace

std::uint32_t architecture() {
  return kArchitecture;
}

Thread::Thread(pid_t id) : id_(id) {
  iovec all{&registers_, sizeof registers_};
  checked(ptrace(PTRACE_GETREGSET, id_, NT_PRSTATUS, &all));
}

void Thread::store() {
  iovec all{&registers_, sizeof registers_};
  checked(ptrace(PTRACE_SETREGSET, id_, NT_PRSTATUS, &all));
}

void Thread::set_arguments(const Arguments& arguments) {
  const auto places = arguments_in(registers_);
  for (std::size_t i = 0; i < places.size(); ++i) *places[i] = arguments[i];
}

void Thread::set_number(std::int64_t number) {
#if defined(__aarch64__)
  int narrow = number;
  iovec one{&narrow, sizeof narrow};
  checked(ptrace(PTRACE_SETREGSET, id_, NT_ARM_SYSTEM_CALL, &one));
#else
  number_in(registers_) = number;
#endif
}

Call Thread::call() const {
  Call call{static_cast<std::int64_t>(number_in(registers_))};
  const auto places = arguments_in(registers_);
  for (std::size_t i = 0; i < places.size(); ++i) call.arguments[i] = *places[i];
  return call;
}

void Thread::replace(const Call& call) {
  set_number(call.number);
  set_arguments(call.arguments);
  store();
}

void Thread::skip(std::int64_t result) {
  set_number(-1);
  result_in(registers_) = result;
  store();
}

std::int64_t Thread::result() const {
  return result_in(registers_);
}

void Thread::put_back(const Arguments& arguments) {
  const std::int64_t returned = result();
  set_arguments(arguments);
  result_in(registers_) = returned;
  store();
}

void Thread::start_again(const Call& call) {
  set_arguments(call.arguments);
  next_number_in(registers_) = call.number;
  instruction_in(registers_) -= kInstructionBytes;
  store();
}

std::string Thread::read(std::uint64_t address, std::size_t size) const {
  std::string bytes(size, '\0');
  const iovec ours{bytes.data(), size};
  const iovec source = theirs(address, size);
  checked(process_vm_readv(id_, &ours, 1, &source, 1, 0));
  return bytes;
}

std::string Thread::read_path(std::uint64_t address) const {
  // A page at a time, since the next may not be mapped.
  for (std::string path; path.size() < PATH_MAX;) {
    const std::uint64_t next = address + path.size();
    path += read(next, kPage - next % kPage);
    if (const auto end = path.find('\0'); end < PATH_MAX) return path.substr(0, end);
  }
  fail(ENAMETOOLONG);
}

void Thread::write(std::uint64_t address, std::string_view bytes) const {
  const iovec ours{const_cast<char*>(bytes.data()), bytes.size()};
  const iovec target = theirs(address, bytes.size());
  checked(process_vm_writev(id_, &ours, 1, &target, 1, 0));
}

std::string Thread::path_of(int descriptor) const {
  const std::string link = descriptor == AT_FDCWD ? "cwd" : "fd/" + std::to_string(descriptor);
  std::error_code error;
  std::string path =
      std::filesystem::read_symlink("/proc/" + std::to_string(id_) + "/" + link, error);
  if (error) fail(error.value() == ENOENT ? EBADF : error.value());
  return path;
}

}  // namespace gradaudit::shield
