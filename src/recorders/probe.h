// The recorder behind probes that are placed by hand.
#pragma once

#include "src/recorders/recorder.h"

namespace gradaudit {

class ProbeRecorder final : public Recorder {
 public:
  ProbeRecorder(Keep keep, bool in_eager, LogLimits limits)
      : Recorder(limits), keep_(keep), in_eager_(in_eager) {}

  using Recorder::read;

  void refuse(const Site& site, const std::string& what) override {
    throw std::invalid_argument("cannot probe '" + site.name + "': it is " + what);
  }

 private:
  Keep wants(const Site& /*site*/, const Origin& origin) override {
    return in_eager_ || origin.in_graph() ? keep_ : Keep::Nothing;
  }

  Keep keep_;
  bool in_eager_;
};

}  // namespace gradaudit
