#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <unistd.h>

#include <fstream>

#include "src/config/reader.h"
#include "src/text.h"

namespace gradaudit {
namespace {

using ::testing::HasSubstr;
using Mode = Tolerance::Mode;

Config parse(const std::string& text) {
  const std::string path = concat(::testing::TempDir(), getpid(), "-audit.yaml");
  std::ofstream(path, std::ios::binary) << text;
  const std::shared_ptr<void> removal(nullptr, [&path](void*) { unlink(path.c_str()); });
  Config config;
  read_config_file(path, config);
  return config;
}

template <typename Action>
std::string error_of(const Action& action) {
  try {
    action();
  } catch (const ConfigError& error) {
    return error.what();
  }
  return "no error";
}

TEST(Glob, CoversPartsAndOptimizerState) {
  EXPECT_TRUE(covers("attn", "attn[0]"));
  EXPECT_TRUE(covers("attn[0]", "attn[0]"));
  EXPECT_TRUE(covers("*.weight", "fc1.weight:exp_avg"));
  EXPECT_TRUE(covers("blocks.?.attn", "blocks.é.attn"));
  EXPECT_TRUE(covers("a*b*c", "aXbXbXc"));
  EXPECT_FALSE(covers("fc1", "fc1.weight"));
  EXPECT_FALSE(covers("attn[01]", "attn0"));
  EXPECT_FALSE(covers("blocks.?", "blocks.10"));
}

TEST(Config, ReadsEveryKey) {
  const Config config = parse(R"(
train: train.py:train
reference: other:loop
check: parity
backend: replay
device: cpu
seed: 7
warmup: 3
steps: {from: 2, to: 8}
deterministic: false
tolerance: {rtol: 1e-5, atol: "1e-8"}
allow: [{cause: batch_statistics, match: "bn*"}]
)");
  EXPECT_EQ(config.train.value_or(LoopTarget{}).text, "train.py:train");
  EXPECT_EQ(config.reference.value_or(LoopTarget{}).text, "other:loop");
  EXPECT_EQ(config.backend.text, "replay");
  EXPECT_EQ(config.device.text, "cpu");
  EXPECT_EQ(config.seed, 7);
  EXPECT_EQ(config.warmup, 3);
  EXPECT_EQ(config.first_step, 2);
  EXPECT_EQ(config.end_step, 8);
  EXPECT_EQ(config.deterministic, Config::Determinism::Off);
  EXPECT_EQ(config.tolerance.rtol, 1e-5);
  EXPECT_EQ(config.tolerance.atol, 1e-8);
  EXPECT_TRUE(allows(config, Cause::BatchStatistics, "bn1"));
  EXPECT_FALSE(allows(config, Cause::BatchStatistics, "fc1"));
  EXPECT_FALSE(allows(config, Cause::Nonfinite, "bn1"));
}

TEST(Config, CheckIsOneWordOrAList) {
  EXPECT_EQ(parse("seed: 1").checks, std::set{Check::Parity});
  EXPECT_EQ(parse("check: accumulation").checks, std::set{Check::Accumulation});
  EXPECT_EQ(parse("check: [accumulation, Accumulation]").checks, std::set{Check::Accumulation});
  EXPECT_EQ(parse("check: [ACCUMULATION, Parity]").checks,
            (std::set{Check::Parity, Check::Accumulation}));
}

TEST(Config, AGlobInBracketsMayHaveAQuestionMark) {
  const Config config = parse("probes: {match: [fc?, ?.bias, 'a?']}  # why?");
  EXPECT_EQ(config.probes.at(0).globs.at(0).text, "fc?");
  EXPECT_EQ(config.probes.at(0).globs.at(1).text, "?.bias");
  EXPECT_EQ(config.probes.at(0).globs.at(2).text, "a?");
}

TEST(Config, AQuoteThatIsNeverClosedSwallowsNothing) {
  for (const std::string quote : {"'", "\""}) {
    EXPECT_THAT(error_of([&] { parse("# it's\ndevice: " + quote + "cpu\nseed: 1\n"); }),
                HasSubstr(":2:9: this quote is never closed"));
  }
}

TEST(Config, APatternThatYamlTakesForAnAliasGetsAHint) {
  for (const std::string pattern : {"*.weight", "*", "[*.bias]"}) {
    EXPECT_THAT(error_of([&] { parse("probes:\n  - match: " + pattern + "\n"); }),
                HasSubstr("starts with * needs quotes"));
  }
}

TEST(Config, ALaterBackendThatCompilesNothingDropsTheCompileSetting) {
  for (const std::string backend : {"replay", "reduce-overhead"}) {
    Config config = parse("{backend: compile, compile: {fullgraph: true}}");
    read_settings("backend: " + backend, "option", config);
    EXPECT_EQ(config.compile.has_value(), backend != "replay");
  }
}

TEST(Config, TheLastMatchingRuleWins) {
  const Config config = parse(R"(
probes:
  - {match: "blocks.*", kinds: [value, final_grad]}
  - {match: "blocks.*.attn", tolerance: {relative: 1e-2}}
  - {match: "blocks.0.*", skip: true}
)");
  EXPECT_TRUE(select(config, {"blocks.1.mlp", Kind::Value}));
  EXPECT_TRUE(select(config, {"blocks.1.w", Kind::SurvivingGrad}));
  EXPECT_FALSE(select(config, {"blocks.1.mlp", Kind::Grad}));
  EXPECT_FALSE(select(config, {"head", Kind::Value}));
  EXPECT_FALSE(select(config, {"blocks.0.attn", Kind::Value}));
  EXPECT_EQ(select(config, {"blocks.1.attn[0]", Kind::Grad}).value_or(Tolerance{}).relative, 1e-2);
}

TEST(Config, SkipRulesAloneStartFromEverySite) {
  const Config config = parse("probes: {match: head, kinds: grad, skip: yes}");
  EXPECT_TRUE(select(config, {"head", Kind::Value}));
  EXPECT_FALSE(select(config, {"head", Kind::Grad}));
}

TEST(Config, TakesFilesAsPeopleSaveThem) {
  const std::string text = "Seed: 5\r\nTOLERANCE: Exact\r\n";
  std::string utf16 = "\xFF\xFE";
  for (const char letter : text) utf16 += {letter, '\0'};
  for (const std::string& saved : {text, "\xEF\xBB\xBF" + text, utf16, "---\n" + text + "---\n"}) {
    EXPECT_EQ(parse(saved).seed, 5);
    EXPECT_EQ(parse(saved).tolerance.mode, Mode::Exact);
  }
  EXPECT_EQ(parse("# nothing\n").warmup, 2);
}

TEST(Config, ALoneCarriageReturnEndsAComment) {
  EXPECT_EQ(parse("# audit\rseed: 3\rwarmup: 4\r").warmup, 4);
}

TEST(Config, NamesANoBreakSpaceUnlessItIsText) {
  for (const char* text :
       {"seed: 1\nwarmup:\u00A03", "probes:\n-\u00A0match: a", "steps:\n\u00A0to: 1"}) {
    EXPECT_THAT(error_of([text] { parse(text); }), HasSubstr("no-break space")) << text;
  }
  EXPECT_EQ(parse("train: a\u00A0b.py:f # c:\u00A0d").train.value_or(LoopTarget{}).text,
            "a\u00A0b.py:f");
}

TEST(Config, RefusesWhatIsPastItsLimits) {
  EXPECT_THAT(error_of([] { parse("probes: " + std::string(5000, '[')); }),
              HasSubstr("more than 32 deep"));
  const std::string globs = join(std::vector<std::string>(400, "a"), ",");
  const std::string rules = join(std::vector<std::string>(400, "*r"), ", ");
  EXPECT_THAT(error_of([&] { parse("probes: [&r {match: [" + globs + "]}, " + rules + "]"); }),
              HasSubstr("over 100000 values"));
}

TEST(Config, ResolvesMergeKeys) {
  const Config config = parse("probes:\n- &a {match: a, skip: true}\n- {<<: *a, match: b}");
  EXPECT_EQ(config.probes.at(1).globs.at(0).text, "b");
  EXPECT_TRUE(config.probes.at(1).skip);
}

TEST(Config, ErrorsSayWhereAndWhat) {
  const std::vector<std::pair<std::string, std::string>> cases = {
      {"seed: 1\nbakend: auto", R"(.yaml:2:1: unknown key "bakend"; did you mean "backend"?)"},
      {"backend: cudagraph", R"(:1:10: unknown backend "cudagraph"; did you mean "cuda_graph"?)"},
      {"probes:\n  - match: a\n    kinds: [grda]",
       R"(:3:13: unknown kinds "grda"; did you mean "grad"?)"},
      {"check: []", ":1:8: check must be at least one value"},
      {"check: [parity, acumulation]",
       R"(:1:17: unknown check "acumulation"; did you mean "accumulation"?)"},
      {"probes: [{kinds: grad}]", ":1:10: a probe rule needs match"},
      {"seed: 1\nSeed: 2", R"(:2:1: the key "seed" is given twice)"},
      {"warmup: -1", ":1:9: warmup must be a whole number"},
      {"warmup:\nseed: 1", ":1:1: warmup must be a whole number"},
      {"tolerance: 1e-3", ":1:12: tolerance must be auto, exact, {relative"},
      {"tolerance: {relative: .nan}", ":1:23: relative must be a finite number"},
      {"tolerance: {relative: -1}", "not negative"},
      {"tolerance: {relative: 1, atol: 1}", "not both"},
      {"steps: {from: 3, to: 3}", "steps selects no step"},
      {"steps:\n\tto: 3", ":2:1: this line is indented with a tab"},
      {"steps: {to: 3", "this is not valid YAML"},
      {"train: r\xE9seau.py:train", R"(:1:8: train must be saved as UTF-8; got "r\xe9seau)"},
      {"train: {script: [a.py, null]}", "with null in quotes"},
      {"compile: {options: {x" + std::string(200, '\1') + ": 1}}", "at most 160 bytes"},
      {"- seed", "the config must be a mapping"},
      {"seed: 1\n---\nseed: 2", "a config is one YAML document"},
      {"probes: &a {<<: *a}", "merge keys nest more than 16 deep"},
      {std::string((1 << 20) + 1, '#'), "at most 1 MiB"},
  };
  for (const auto& one : cases) {
    EXPECT_THAT(error_of([&one] { parse(one.first); }), HasSubstr(one.second));
  }
}

TEST(Config, APatternThatMatchesNothingIsAnError) {
  const Config config = parse("probes:\n  - match: \"block.*\"");
  EXPECT_THAT(
      error_of([&config] { require_matches(config, {"model", "blocks", "blocks.0.attn"}); }),
      HasSubstr(R"(:2:12: no module or tensor matches "block.*"; did you mean "blocks.*"?)"));
  EXPECT_NO_THROW(require_matches(config, {"block.0"}));
}

}  // namespace
}  // namespace gradaudit
