#include "src/store/recording.h"

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <iomanip>
#include <set>
#include <utility>

#include "src/config/reader.h"
#include "src/json.h"
#include "src/store/config_writer.h"
#include "src/store/fields.h"
#include "src/store/files.h"
#include "src/store/step_file.h"
#include "src/text.h"

namespace gradaudit {
namespace {

namespace fs = std::filesystem;
using store::Json;

constexpr const char* kManifest = "trace.json";
constexpr const char* kStart = "start.safetensors";
constexpr const char* kEnd = "end.safetensors";
constexpr std::uintmax_t kLargestManifest = 4U << 20U;
constexpr int kMostRanks = 1 << 16;

// Files are numbered from 0, whichever step came first.
std::string step_name(std::size_t number) {
  return concat("step", std::setw(6), std::setfill('0'), number, ".safetensors");
}

// Any failure of `work` becomes a TraceError that starts with the path.
template <typename Work>
auto at(const fs::path& path, const Work& work) {
  const std::string name = printable(path.string());
  try {
    return work();
  } catch (const fs::filesystem_error& error) {
    throw TraceError(concat(name, ": ", error.code().message()));
  } catch (const TraceError& error) {
    throw TraceError(concat(name, ": ", error.what()));
  } catch (const ConfigError& error) {
    throw TraceError(concat(name, ": it is corrupt: ", error.what()));
  } catch (const Json::exception& error) {
    throw TraceError(concat(name, ": it is corrupt: ", printable(error.what())));
  }
}

// Some file systems cannot refuse to replace. A plain rename replaces only an empty folder.
bool rename_to_new(const fs::path& from, const fs::path& to) {
  if (renameat2(AT_FDCWD, from.c_str(), AT_FDCWD, to.c_str(), RENAME_NOREPLACE) == 0) return true;
  return (errno == EINVAL || errno == ENOSYS) && std::rename(from.c_str(), to.c_str()) == 0;
}

void read_manifest(const fs::path& path, Recording& recording) {
  Json manifest = store::parse_json(store::read_file(path, kLargestManifest));
  store::decode(manifest.at("format"), recording.format);
  if (recording.format > kTraceFormat) {
    throw TraceError(concat("this trace has format ", recording.format,
                            ", and this gradaudit reads formats up to ", kTraceFormat,
                            "; upgrade gradaudit"));
  }
  const Json checksum = manifest.at("crc32");
  manifest.erase("crc32");
  store::require(checksum == store::crc32(dump_json(manifest)), "its checksum is wrong");
  store::decode(manifest.at("ranks"), recording.ranks);
  store::require(recording.ranks >= 1 && recording.ranks <= kMostRanks, "its ranks are impossible");
  store::require(manifest.at("provenance").is_object(), "its provenance is no object");
  recording.provenance = dump_json(manifest["provenance"]);
  read_settings(dump_json(manifest.at("config")), "the trace's config", recording.config);
}

}  // namespace

Recording Recording::create(const fs::path& path, const Config& config,
                            const std::string& provenance, int ranks) {
  Json manifest = {{"format", kTraceFormat},
                   {"ranks", ranks},
                   {"config", store::parse_json(write_config(config))},
                   {"provenance", store::parse_json(provenance)}};
  manifest["crc32"] = store::crc32(dump_json(manifest));
  at(path, [&] {
    fs::path target = fs::absolute(path).lexically_normal();
    if (!target.has_filename()) target = target.parent_path();
    if (fs::exists(fs::symlink_status(target))) {
      throw TraceError("it exists, and gradaudit overwrites no trace; remove it or name another");
    }
    const fs::path draft = target.parent_path() / concat(".gradaudit-draft-", getpid());
    fs::create_directories(draft);
    try {
      store::write_file(draft / kManifest, dump_json(manifest, 2) + "\n");
      if (!rename_to_new(draft, target)) {
        throw TraceError("cannot make it: " + std::generic_category().message(errno));
      }
    } catch (...) {
      fs::remove_all(draft);
      throw;
    }
  });
  return open(path);
}

Recording Recording::open(const fs::path& path) {
  at(path, [&] {
    if (!fs::exists(path)) throw TraceError("there is no such trace");
    if (!fs::exists(path / kManifest)) {
      throw TraceError(concat("this is no trace, which is a folder that holds ", kManifest));
    }
  });
  Recording recording{path};
  at(path / kManifest, [&] { read_manifest(path / kManifest, recording); });
  return recording;
}

fs::path Recording::folder(int rank, int noise) const {
  return path / concat("rank", rank) / (noise == 0 ? "run" : concat("noise", noise));
}

int Recording::noise_runs(int rank) const {
  int count = 0;
  while (at(path, [&] { return fs::exists(folder(rank, count + 1)); })) ++count;
  return count;
}

Trace Recording::read(int rank, int noise) const {
  Trace run = read_with_shards(rank, noise);
  const auto is_placed = [](const Record& record) { return record.placement != nullptr; };
  std::erase_if(run.start, is_placed);
  for (Step& step : run.steps) {
    std::set<Site> partial;  // One rank's term of a gradient is not compared on its own.
    for (const Record& record : step.records) {
      if (is_placed(record) && record.placement->terms > 1 && record.site.kind == Kind::FinalGrad)
        partial.insert(record.site);
    }
    std::erase_if(step.records, [&](const Record& record) {
      return is_placed(record) || partial.contains(record.site);
    });
  }
  return run;
}

Trace Recording::read_with_shards(int rank, int noise) const {
  const fs::path home = folder(rank, noise);
  Trace run;
  run.facts.rank = rank;
  // The end is looked for first, so that a run which is still going reads as unfinished.
  const bool has_end = at(home, [&] { return fs::exists(home / kEnd); });
  std::set<std::string> step_files;
  at(home, [&] {
    if (!fs::exists(home)) return;
    for (const fs::directory_entry& entry : fs::directory_iterator(home)) {
      const std::string name = entry.path().filename();
      if (name.starts_with("step") && name.ends_with(".safetensors")) step_files.insert(name);
    }
  });
  const auto load = [&](const std::string& name) {
    return at(home / name, [&] {
      return store::decode_step(store::read_file(home / name, store::kLargestFile), run);
    });
  };
  if (!step_files.empty()) {
    Step start = load(kStart);
    run.start = std::move(start.records);
  }
  for (std::size_t number = 0; number < step_files.size(); ++number) {
    Step step = load(step_name(number));
    at(home / step_name(number), [&] {
      store::require(run.steps.empty() || step.index > run.steps.back().index,
                     "its step is out of order");
    });
    run.steps.push_back(std::move(step));
  }
  if (has_end) {
    const int steps = load(kEnd).index;
    at(home, [&] {
      if (steps == std::ssize(run.steps)) return;
      throw TraceError(concat("it is truncated: it had ", counted(steps, "step"), ", and has ",
                              run.steps.size()));
    });
  }
  run.is_cut_off = !has_end;
  return run;
}

RunWriter::RunWriter(fs::path folder) : folder_(std::move(folder)) {
  // By a rename, so that a kill cannot leave half of the old files.
  const fs::path old = folder_.parent_path() / ".discarded";
  at(folder_, [&] {
    if (fs::exists(folder_)) fs::rename(folder_, old);
    fs::remove_all(old);
    fs::create_directories(folder_);
  });
}

void RunWriter::flush(Trace& run) {
  for (const Step& step : std::exchange(run.steps, {})) {
    if (steps_ == 0) {
      store::write_file(folder_ / kStart,
                        store::encode_step({step.index, std::exchange(run.start, {})}, run));
    }
    store::write_file(folder_ / step_name(steps_), store::encode_step(step, run));
    ++steps_;
  }
}

void RunWriter::finish(Trace& run) {
  flush(run);
  store::write_file(folder_ / kEnd, store::encode_step({steps_}, run));
}

}  // namespace gradaudit
