// The files as one run sees them: the user's, with the run's own changes on top.
//
// The run's own file /a/b lies at STORE/files/a/b. A folder there starts as a link to the user's
// folder, in which all other names are looked up. Before it is listed, or loses one of the user's
// names, it gets a stub for each of them and drops the link. So a removal or a rename moves a stub,
// and only a file that is changed in place is copied.
#pragma once

#include <sys/types.h>

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace gradaudit::shield {

// What a call does with a path.
enum class Access : std::uint8_t {
  kLook,       // Reads what it is, without opening it.
  kRead,       // Opens it, so a folder may be listed.
  kCreate,     // Makes it, and leaves it alone if it exists.
  kWrite,      // Opens it to write.
  kOverwrite,  // The same, but its content is dropped.
  kChange,     // Its mode, owner, times, size or number of links.
  kRemove,     // Its name goes, or is given to something else.
};

struct Entry {
  enum class Owner : std::uint8_t { kUser, kRun, kExempt };

  std::string name;   // As the run knows it, with no link or dots in it. The root's is empty.
  std::string place;  // Where it lies.
  Owner owner = Owner::kUser;
  mode_t mode = 0;  // 0 if there is no such file.
};

struct Lookup {
  std::vector<Entry> chain;  // From the root to the file.
  bool is_detour = false;    // By itself, the kernel would have gone another way.
};

// Failures are std::system_error, with the number that the call should fail with.
class Overlay {
 public:
  // Paths that match a pattern of `exempt`, and all below them, are used as they are.
  Overlay(const std::string& store, std::vector<std::string> exempt);
  Overlay(const Overlay&) = delete;
  Overlay& operator=(const Overlay&) = delete;
  ~Overlay();

  // Ranks share a store, so all below needs this lock.
  void lock() const;
  void unlock() const;

  bool has_changes() const;

  // `path` is absolute. `thread` is what /proc/self means in it.
  Lookup find(const std::string& path, bool follows_link, pid_t thread) const;

  // Makes the file ready for `access`. Returns the path to use, if it is another.
  std::optional<std::string> prepare(Lookup& lookup, Access access) const;

  // The run's name for a place, if that is in the store.
  std::optional<std::string> name_of(const std::string& place) const;

 private:
  Entry root() const;
  Entry child(const Entry& folder, const std::string& word) const;
  void take_folders(std::vector<Entry>& chain, std::size_t count) const;
  void take(std::vector<Entry>& chain, bool with_content) const;
  void take_name(std::vector<Entry>& chain) const;

  std::string files_;
  std::vector<std::string> exempt_;
  int lock_;
};

}  // namespace gradaudit::shield
