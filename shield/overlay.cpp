#include "shield/overlay.h"

#include <fcntl.h>
#include <fnmatch.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <deque>
#include <filesystem>
#include <fstream>
#include <sstream>

#include "shield/error.h"

namespace gradaudit::shield {
namespace {

namespace fs = std::filesystem;
using Owner = Entry::Owner;

constexpr const char* kRest = "/.gradaudit-rest";   // A folder's link to the user's.
constexpr mode_t kStub = S_IFREG | S_ISVTX | 0400;  // Such a file holds the path of the user's.
constexpr int kMostLinks = 40;

mode_t mode_at(const std::string& place) {
  struct stat status{};
  if (lstat(place.c_str(), &status) == 0) return status.st_mode;
  if (errno != ENOENT) fail(errno);
  return 0;
}

Entry users(const std::string& name, const std::string& place) {
  return {name, place, Owner::kUser, mode_at(place)};
}

std::optional<std::string> rest_of(const std::string& folder) {
  std::error_code error;
  const std::string rest = fs::read_symlink(folder + kRest, error);
  if (error) return std::nullopt;
  return rest == "/" ? "" : rest;
}

void link_folder(const std::string& own, const std::string& original) {
  const std::string target = original.empty() ? "/" : original;
  checked(mkdir(own.c_str(), S_IRWXU));
  fs::create_symlink(target, own + kRest);
  checked(chmod(own.c_str(), mode_at(target) | S_IRWXU));
}

// Stubs have the type of what they stand for, since a listing tells types.
void fill_with_stubs(const std::string& folder) {
  const auto rest = rest_of(folder);
  if (!rest) return;
  for (const auto& entry : fs::directory_iterator(*rest + "/")) {
    const std::string own = folder / entry.path().filename();
    if (mode_at(own) != 0) continue;
    if (entry.is_symlink()) {
      fs::copy_symlink(entry.path(), own);
    } else if (entry.is_directory()) {
      link_folder(own, entry.path());
    } else {
      if (!(std::ofstream(own) << entry.path().string() << std::flush)) fail(errno);
      checked(chmod(own.c_str(), kStub));
    }
  }
  fs::remove(folder + kRest);
}

void push_words(const std::string& path, std::deque<std::string>& words) {
  std::vector<std::string> parts;
  std::istringstream stream(path);
  for (std::string word; std::getline(stream, word, '/');) {
    if (!word.empty() && word != ".") parts.push_back(word);
  }
  words.insert(words.begin(), parts.begin(), parts.end());
}

// What lies in /proc is the kernel's to find, but for its links to ordinary files and folders.
// `words` follow /proc, and lose those of such a link.
std::optional<std::string> take_process_link(std::deque<std::string>& words, bool follows_link,
                                             pid_t thread) {
  const std::size_t length = words.size() > 1 && words[1] == "fd" ? 3 : 2;
  if (words.size() < length + (follows_link ? 0 : 1)) return std::nullopt;
  std::string link = "/proc/" + (words[0].ends_with("self") ? std::to_string(thread) : words[0]);
  for (std::size_t i = 1; i < length; ++i) link += "/" + words[i];
  std::error_code error;
  const fs::path target = fs::read_symlink(link, error);
  if (error || !target.is_absolute() || !fs::equivalent(target, link, error)) return std::nullopt;
  words.erase(words.begin(), words.begin() + length);
  return target.string();
}

}  // namespace

Overlay::Overlay(const std::string& store, std::vector<std::string> exempt)
    : files_(fs::canonical(store) / "files"),
      exempt_(std::move(exempt)),
      lock_(checked(open((store + "/lock").c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0600), "open")) {}

Overlay::~Overlay() {
  close(lock_);
}

void Overlay::lock() const {
  checked(flock(lock_, LOCK_EX));
}

void Overlay::unlock() const {
  flock(lock_, LOCK_UN);
}

bool Overlay::has_changes() const {
  return mode_at(files_) != 0;
}

std::optional<std::string> Overlay::name_of(const std::string& place) const {
  if (!(place + "/").starts_with(files_ + "/")) return std::nullopt;
  return place == files_ ? "/" : place.substr(files_.size());
}

Entry Overlay::root() const {
  return has_changes() ? Entry{"", files_, Owner::kRun, S_IFDIR}
                       : Entry{"", "", Owner::kUser, S_IFDIR};
}

Entry Overlay::child(const Entry& folder, const std::string& word) const {
  const std::string name = folder.name + "/" + word;
  const auto matches = [&](const std::string& pattern) {
    return fnmatch(pattern.c_str(), name.c_str(), FNM_NOESCAPE) == 0;
  };
  if (folder.owner == Owner::kExempt || std::ranges::any_of(exempt_, matches)) {
    return {name, name, Owner::kExempt, mode_at(name)};
  }
  const std::string place = folder.place + "/" + word;
  if (folder.owner == Owner::kUser) return users(name, place);
  const mode_t mode = mode_at(place);
  if (mode == kStub) {
    std::string original;
    std::getline(std::ifstream(place), original, '\0');
    return users(name, original);
  }
  const auto rest = mode == 0 ? rest_of(folder.place) : std::nullopt;
  return rest ? users(name, *rest + "/" + word) : Entry{name, place, Owner::kRun, mode};
}

Lookup Overlay::find(const std::string& path, bool follows_link, pid_t thread) const {
  Lookup lookup{{root()}};
  auto& chain = lookup.chain;
  std::deque<std::string> words;
  int links = 0;
  const auto go_to = [&](const std::string& target) {
    if (++links > kMostLinks) fail(ELOOP);
    if (target.starts_with('/')) chain.resize(1);
    const auto name = name_of(target);
    lookup.is_detour |= name.has_value();
    push_words(name.value_or(target), words);
  };
  go_to(path);
  while (!words.empty()) {
    if (!S_ISDIR(chain.back().mode)) fail(chain.back().mode == 0 ? ENOENT : ENOTDIR);
    const std::string word = std::move(words.front());
    words.pop_front();
    if (word == "..") {
      lookup.is_detour |= chain.back().place != chain.back().name;
      if (chain.size() > 1) chain.pop_back();
    } else if (word == "proc" && chain.size() == 1) {
      if (const auto target = take_process_link(words, follows_link, thread)) {
        go_to(*target);
        continue;
      }
      std::string name = "/proc";
      for (; !words.empty(); words.pop_front()) name += "/" + words.front();
      chain.push_back({name, name, Owner::kExempt, S_IFREG});
    } else if (Entry entry = child(chain.back(), word);
               S_ISLNK(entry.mode) && (follows_link || !words.empty())) {
      lookup.is_detour |= entry.place != entry.name;
      go_to(fs::read_symlink(entry.place));
    } else {
      chain.push_back(std::move(entry));
    }
  }
  return lookup;
}

void Overlay::take_folders(std::vector<Entry>& chain, std::size_t count) const {
  for (std::size_t i = 0; i < count; ++i) {
    Entry& folder = chain[i];
    if (folder.owner != Owner::kUser) continue;
    link_folder(files_ + folder.name, folder.place);
    folder.place = files_ + folder.name;
    folder.owner = Owner::kRun;
  }
}

// The last entry becomes the run's own, to change or to make.
void Overlay::take(std::vector<Entry>& chain, bool with_content) const {
  Entry& entry = chain.back();
  take_folders(chain, chain.size() - (S_ISDIR(entry.mode) ? 0 : 1));
  if (entry.owner != Owner::kUser) return;
  const std::string own = files_ + entry.name;
  if (entry.mode != 0) {
    const std::string draft = files_ + ".draft";  // A copy that fails must not hide the original.
    fs::remove(draft);
    if (S_ISLNK(entry.mode)) {
      fs::copy_symlink(entry.place, draft);
    } else if (!S_ISREG(entry.mode)) {
      fail(EPERM);
    } else if (with_content) {
      fs::copy_file(entry.place, draft);
      fs::last_write_time(draft, fs::last_write_time(entry.place));
    } else {
      close(checked(creat(draft.c_str(), 0)));
      checked(chmod(draft.c_str(), entry.mode));
    }
    fs::rename(draft, own);
  }
  entry.place = own;
  entry.owner = Owner::kRun;
}

// Afterwards, what happens to the last entry in the store is all that the run sees of its name.
void Overlay::take_name(std::vector<Entry>& chain) const {
  if (chain.size() == 1) fail(EBUSY);
  take_folders(chain, chain.size() - 1);
  Entry& entry = chain.back();
  const Entry& folder = chain[chain.size() - 2];
  const auto rest = rest_of(folder.place);
  if (rest && mode_at(*rest + entry.name.substr(folder.name.size())) != 0) {
    fill_with_stubs(folder.place);
  }
  entry.place = files_ + entry.name;
  if (S_ISDIR(entry.mode)) fill_with_stubs(entry.place);
}

std::optional<std::string> Overlay::prepare(Lookup& lookup, Access access) const {
  auto& chain = lookup.chain;
  const Entry& entry = chain.back();
  const bool may_create = access >= Access::kCreate && access != Access::kChange;
  const bool is_special =
      entry.mode != 0 && !S_ISREG(entry.mode) && !S_ISDIR(entry.mode) && !S_ISLNK(entry.mode);
  if (entry.mode == 0 && !may_create) fail(ENOENT);
  if (entry.owner == Owner::kExempt) {
    // The run may have made the folder that holds a cache.
    if (entry.mode == 0) fs::create_directories(fs::path(entry.name).parent_path());
  } else if (access == Access::kRemove) {
    take_name(chain);
  } else if (entry.mode == 0 || access == Access::kChange ||
             (access >= Access::kWrite && !is_special)) {
    take(chain, access != Access::kOverwrite);
  } else if (S_ISDIR(entry.mode) && entry.place != entry.name) {
    take_folders(chain, chain.size());  // Its place must tell its name, once it is open.
    if (access == Access::kRead) fill_with_stubs(entry.place);
  }
  if (entry.place == entry.name && !lookup.is_detour) return std::nullopt;
  return entry.place.empty() ? "/" : entry.place;
}

}  // namespace gradaudit::shield
