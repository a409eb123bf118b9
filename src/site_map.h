// A map from sites that is quickest when asked in the same order again, as step after step does.
#pragma once

#include <unordered_map>
#include <utility>
#include <vector>

#include "src/site.h"

namespace gradaudit {

template <typename Value>
class SiteMap {
 public:
  SiteMap() = default;
  SiteMap(const SiteMap&) = delete;
  SiteMap& operator=(const SiteMap&) = delete;
  ~SiteMap() = default;

  // `make` gives the value of a site that is new.
  template <typename Make>
  Value& get(const Site& site, const Make& make) {
    Entry* entry = last_ != nullptr ? last_->next : nullptr;
    if (entry == nullptr || *entry->site != site) {
      auto found = entries_.find(site);
      if (found == entries_.end()) found = entries_.emplace(site, Entry{make()}).first;
      entry = &found->second;
      entry->site = &found->first;
      if (last_ != nullptr) last_->next = entry;
    }
    last_ = entry;
    return entry->value;
  }

  [[nodiscard]] std::size_t size() const { return entries_.size(); }

  [[nodiscard]] std::vector<const Site*> sites() const {
    std::vector<const Site*> all;
    all.reserve(size());
    for (const auto& [site, entry] : entries_) all.push_back(&site);
    return all;
  }

 private:
  struct Entry {
    Value value;
    const Site* site = nullptr;
    Entry* next = nullptr;  // What was asked for after it, the last time.
  };

  std::unordered_map<Site, Entry, SiteHash> entries_;
  Entry* last_ = nullptr;
};

}  // namespace gradaudit
