#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "src/config/reader.h"
#include "src/store/config_writer.h"
#include "src/store/files.h"
#include "src/store/safetensors.h"
#include "src/store/step_file.h"
#include "src/store/transport.h"
#include "tests/records.h"

namespace gradaudit::testing {
namespace {

Trace sample() {
  Trace trace;
  trace.facts = {.backend = "eager", .rank = 3, .replicas = {{"w", 1}}, .names = {"w", "é\n"}};
  trace.facts.failure = {.step = 2, .message = "oops", .source = Source{"a.py", 7, "x"}};
  trace.unreadable = {{{"s", Kind::SurvivingGrad}, "a sparse tensor"}};
  trace.start = {record("w", Kind::State, normal(300, 1))};
  trace.steps = {{5, {value<float>({1, -1e9F, NAN, INFINITY}, true), value<float>({}, true)}}};
  trace.tape.ops = {{.name = "aten.add", .inputs = {{.storage = ~0ULL, .shape = {2, 3}}}}};
  trace.tape.fingerprints[{4, 1}] = fingerprint<double>({1e308, 1e308, 1e308, 1e308});
  return trace;
}

TEST(Store, ChecksumsAsZlibDoes) {
  EXPECT_EQ(store::crc32("6789", store::crc32("12345")), 0xCBF43926U);
}

TEST(Store, ATraceSurvivesItsJourney) {
  const Trace sent = sample();
  const Trace got = unpack_trace(pack(sent));
  EXPECT_EQ(pack(got), pack(sent));
  const Record& before = sent.steps[0].records[0];
  const Record& after = got.steps.at(0).records.at(0);
  EXPECT_EQ(*after.values, *before.values);
  EXPECT_EQ(after.fingerprint.hash, before.fingerprint.hash);
  EXPECT_EQ(after.fingerprint.mask_sketch, before.fingerprint.mask_sketch);
  EXPECT_EQ(*got.start.at(0).fingerprint.sketch, *sent.start[0].fingerprint.sketch);
  EXPECT_EQ(got.facts.names, sent.facts.names);
  EXPECT_EQ(got.unreadable, sent.unreadable);
  EXPECT_EQ(got.tape.ops.at(0).inputs.at(0).storage, ~0ULL);
  EXPECT_EQ(got.tape.fingerprints.at({4, 1}).norm, INFINITY);
}

TEST(Store, APlanSurvivesItsJourney) {
  const RunPlan sent{.role = Role::Bare,
                     .purpose = "é",
                     .last_step = 1,
                     .keep = {{"w", Kind::SurvivingGrad}},
                     .keep_step = 2,
                     .limits = {3, 4, 5},
                     .note_layers = true,
                     .tape_captures = true,
                     .tape_from = 0,
                     .writes = {"aten.add_ at a.py:1"},
                     .probe_losses = true,
                     .probe_input_grads = true,
                     .anchoring = Anchoring{8, std::set<Site>{{"fc", Kind::InputGrad}}, "probed/1"},
                     .saved_calls = {"fc"},
                     .stage = Stage::None,
                     .jitter = Jitter{6, ~0ULL, 7, 0.25},
                     .following = Following{"bare/2", 3, {{"fc", Kind::Value}}, true},
                     .capturing_steps = std::set<int>{},
                     .without_dropout = true,
                     .loss_factor = 0.5,
                     .shares_batches = true};
  const RunPlan got = unpack_plan(pack(sent));
  EXPECT_EQ(pack(got), pack(sent));
  EXPECT_NE(pack(got), pack(RunPlan{}));
  EXPECT_EQ(got.purpose, "é");
  EXPECT_EQ(got.tape_from, 0);
  EXPECT_EQ(got.capturing_steps, std::set<int>{});
  EXPECT_EQ(got.anchoring.value_or(Anchoring{}).sites, sent.anchoring.value_or(Anchoring{}).sites);
  EXPECT_EQ(unpack_plan(pack(RunPlan{})).tape_from, std::nullopt);
}

TEST(Store, AMeasurementKeepsItsLongWayOnItsJourney) {
  const Trace sent{.measurements = {{.is_far = true, .rows = {.indices = {3}, .factor = -1}}}};
  const Measurement got = unpack_trace(pack(sent)).measurements.at(0);
  EXPECT_TRUE(got.is_far);
  EXPECT_EQ(got.rows.indices, std::vector<std::int64_t>{3});
  EXPECT_EQ(got.rows.factor, -1);
}

TEST(Store, AJourneyThatEndsEarlyIsAnError) {
  const std::string bytes = pack(sample());
  for (std::size_t size = 0; size < bytes.size(); size += 97)
    EXPECT_THROW(unpack_trace(bytes.substr(0, size)), TraceError) << size;
}

TEST(Store, WhatRanInTheComparedStepsSurvivesItsJourney) {
  const Facts sent{.asked_role = true,
                   .functions = {{"step", {1, 2, 3, "first"}}},
                   .captures = true,
                   .replay_steps = {4, 5},
                   .dropouts_left_out = {0.25},
                   .batch_norms = {"bn"},
                   .dropouts = {0.1, 0.5},
                   .draws = true,
                   .compilation = {.graphs = 7, .graphs_run = 6, .backends = {"inductor", "own"}}};
  const Facts got = unpack_trace(pack(Trace{sent})).facts;
  EXPECT_TRUE(got.asked_role);
  EXPECT_TRUE(got.captures);
  EXPECT_TRUE(got.draws);
  const auto& [compared, replays, other_replays, first_name] = got.functions.at("step");
  EXPECT_EQ((std::vector{compared, replays, other_replays}), (std::vector{1, 2, 3}));
  EXPECT_EQ(first_name, "first");
  EXPECT_EQ(got.replay_steps, sent.replay_steps);
  EXPECT_EQ(got.dropouts_left_out, sent.dropouts_left_out);
  EXPECT_EQ(got.batch_norms, sent.batch_norms);
  EXPECT_EQ(got.dropouts, sent.dropouts);
  EXPECT_EQ(got.compilation.graphs_run, 6);
  EXPECT_EQ(got.compilation.backends, sent.compilation.backends);
}

TEST(Store, NoChangedByteAndNoCutGoesUnnoticed) {
  const Trace trace = sample();
  const std::string bytes = store::encode_step(trace.steps[0], trace);
  for (std::size_t at = 0; at < bytes.size(); at += at < 2000 ? 1 : 97) {
    Trace ignored;
    std::string changed = bytes;
    changed[at] = static_cast<char>(changed[at] ^ 1);
    EXPECT_THROW(store::decode_step(changed, ignored), TraceError) << at;
    EXPECT_THROW(store::decode_step(bytes.substr(0, at), ignored), TraceError) << at;
  }
}

TEST(Store, RefusesImpossibleContentUnderARightChecksum) {
  const Trace trace = sample();
  const std::string bytes = store::encode_step(trace.steps[0], trace);
  for (const auto& [right, wrong] : std::vector<std::pair<std::string, std::string>>{
           {R"("shape":[4])", R"("shape":[-4])"},
           {R"("shape":[4])", R"("shape":[5])"},
           {R"("shape":[4])", R"("shape":[4294967296,4294967296])"},
           {R"("sketch":0)", R"("sketch":9)"},
           {R"("step":5)", R"("step":1e99)"},
           {R"("step":5)", R"("step":2147483647)"},
           {R"("replays":[])", R"("replays":[2147483647,2147483647])"},
           {"float32", "float33"},
           {R"("kind":"value")", R"("kind":7)"}}) {
    store::TensorFile file = store::from_safetensors(bytes);
    file.text.replace(file.text.find(right), right.size(), wrong);
    Trace ignored;
    EXPECT_THROW(store::decode_step(store::to_safetensors(file), ignored), TraceError) << wrong;
  }
}

TEST(Store, AConfigReadsBackAsItWasWritten) {
  Config config;
  read_settings(R"({check: accumulation, seed: 18446744073709551615, steps: {from: 2, to: 4},
      deterministic: no, tolerance: {rtol: 1e-5}, compile: {options: {a: "1", b: 1}},
      probes: [{match: ["é\"\\", "null"], kinds: grad, tolerance: {relative: 1e-30}},
               {match: b, skip: true}], allow: {cause: nonfinite}})",
                "test", config);
  Config again;
  read_settings(write_config(config), "test", again);
  EXPECT_EQ(write_config(again), write_config(config));
  EXPECT_EQ(again.seed, ~0ULL);
  EXPECT_EQ(again.deterministic, Config::Determinism::Off);
  EXPECT_EQ(again.probes.at(0).globs.at(0).text, "é\"\\");
  EXPECT_EQ(select(again, {"null", Kind::Grad}).value_or(Tolerance{}).relative, 1e-30);
  EXPECT_TRUE(allows(again, Cause::Nonfinite, "x"));
  EXPECT_EQ(again.checks, std::set{Check::Accumulation});

  config.checks = {Check::Parity, Check::Accumulation};
  read_settings(write_config(config), "test", again);
  EXPECT_EQ(again.checks, config.checks);
}

}  // namespace
}  // namespace gradaudit::testing
