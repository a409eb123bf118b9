// The recorder of an audit's run, which cuts observations into steps.
#pragma once

#include <deque>
#include <mutex>
#include <optional>

#include "src/config/config.h"
#include "src/recorders/recorder.h"
#include "src/run_plan.h"
#include "src/site_map.h"
#include "src/store/recording.h"
#include "src/trace.h"

namespace gradaudit {

// The caller waits for all streams before each of begin_step, end_start and end_step.
class Tracer final : public Recorder {
 public:
  // `shelf` is a new file for the values that the plan wants shelved. Without one, they stay.
  Tracer(Config config, RunPlan plan, std::string shelf = {});

  // Whether the config's rules select the site.
  bool selects(const Site& site) override;

  // While it has a placement, a site is also read by its positions in the whole tensor.
  void place(const Site& site, std::optional<Placement> placement);

  // Discards what was observed since the last step. A step without an index is not compared.
  void begin_step(std::optional<int> index);

  // What was observed since begin_step is the state before the first step; the step goes on.
  void end_start();

  void end_step(std::optional<Update> update = {});

  // Fetches the records of finished steps from the GPU. It waits for nothing, and so costs nothing
  // while the GPU works on the next step.
  void catch_up();

  // The anchors among the records of the start, or else of the step that has just ended.
  // A GPU only lends their values, so call it at once.
  std::vector<Record> take_anchors(bool of_start);

  // Hands the finished steps to the writer, so that a long recording holds none.
  void write(RunWriter& writer, Facts facts);

  // An unfinished step is dropped.
  Trace finish(Facts facts);

  void refuse(const Site& site, const std::string& what) override;

 private:
  // What becomes of a reading.
  using Consumer = std::function<void(Reading)>;

  Keep wants(const Site& site, const Origin& origin) override;
  std::shared_ptr<const Placement> placement_of(const Site& site) override;
  [[nodiscard]] bool keeps_values_now() const;
  [[nodiscard]] bool keeps_anchors_now() const;
  void cut_for(Consumer consume);
  std::vector<Record> kept_of(Reading reading);
  void set_facts(Facts facts);
  void shelve_values();

  const Config config_;
  const RunPlan plan_;
  const std::string shelf_;
  std::deque<Consumer> uncollected_;  // Only the thread that runs the steps uses it.

  std::mutex guard_;  // Held for all below, and never while the log is used.
  std::optional<int> step_;
  SiteMap<bool> selected_;
  std::map<Site, std::shared_ptr<const Placement>> placements_;
  Trace trace_;
};

}  // namespace gradaudit
