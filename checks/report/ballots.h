// How the reports of several ranks become one.
#pragma once

#include <string>
#include <vector>

#include "checks/report/report.h"

namespace gradaudit {

// What a rank tells the others of its report.
std::string ballot_of(const Report& report);

// The rank whose report speaks for all: the first to go wrong, or else to be inconclusive.
int elect(const std::vector<std::string>& ballots);

// Makes the elected report true of all ranks.
void speak_for_all(Report& report, const std::vector<std::string>& ballots);

}  // namespace gradaudit
