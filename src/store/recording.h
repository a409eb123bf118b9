// A trace on disk: a folder with a manifest, and a folder of files for each rank and run.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "src/config/config.h"
#include "src/store/error.h"
#include "src/trace.h"

namespace gradaudit {

inline constexpr int kTraceFormat = 1;

class Recording {
 public:
  // It appears at once, with no runs. Throws if the path exists. `provenance` is a JSON object.
  static Recording create(const std::filesystem::path& path, const Config& config,
                          const std::string& provenance, int ranks);

  static Recording open(const std::filesystem::path& path);

  // `noise` numbers a noise run from 1; 0 is the run itself.
  [[nodiscard]] std::filesystem::path folder(int rank, int noise) const;
  [[nodiscard]] int noise_runs(int rank) const;

  // The steps that were finished, which may be none.
  [[nodiscard]] Trace read(int rank, int noise = 0) const;

  // With the records that have a placement, too.
  [[nodiscard]] Trace read_with_shards(int rank, int noise) const;

  std::filesystem::path path;
  int format = kTraceFormat;
  int ranks = 1;
  Config config;
  std::string provenance;
};

// Writes one run into its folder.
class RunWriter {
 public:
  // What an earlier attempt left in the folder goes.
  explicit RunWriter(std::filesystem::path folder);

  // Takes the records out of `run`, and stores them with its facts.
  void flush(Trace& run);

  // Marks the run as ended.
  void finish(Trace& run);

 private:
  std::filesystem::path folder_;
  int steps_ = 0;
};

}  // namespace gradaudit
