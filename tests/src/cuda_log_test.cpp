// Small enough to run under compute-sanitizer: `make sanitize`.
#include <cuda_runtime_api.h>
#include <gtest/gtest.h>

#include <cstdlib>
#include <cstring>

#include "src/cuda/ring.h"
#include "src/cuda/runtime.h"
#include "src/log.h"
#include "tests/records.h"

namespace gradaudit::testing {
namespace {

void ok(cudaError_t status) {
  cuda::check(status, "run the test");
}

class CudaLog : public ::testing::Test {
 protected:
  void SetUp() override {
    int devices = 0;
    if (cudaGetDeviceCount(&devices) != cudaSuccess || devices == 0) {
      const char* required = std::getenv("GRADAUDIT_REQUIRE_CUDA");  // NOLINT(concurrency-*)
      ASSERT_FALSE(required != nullptr && std::string_view(required) == "1") << "there is no GPU";
      GTEST_SKIP() << "there is no GPU";
    }
    ok(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  }

  void TearDown() override {
    if (stream == nullptr) return;
    ok(cudaStreamDestroy(stream));
    cuda::free_retired();
  }

  // Of exactly this size, so that memcheck sees any read past it.
  template <typename T>
  std::shared_ptr<void> upload(const std::vector<T>& values) {
    void* data = nullptr;
    ok(cudaMalloc(&data, values.size() * sizeof(T)));
    ok(cudaMemcpyAsync(data, values.data(), values.size() * sizeof(T), cudaMemcpyDefault, stream));
    ok(cudaStreamSynchronize(stream));
    return {data, cudaFree};
  }

  static void append(Log& log, const char* name, const View& view, cudaStream_t on,
                     bool keep_values = true, bool may_wait = false) {
    log.append({.site = {name, Kind::Value},
                .view = view,
                .device = 0,
                .stream = on,
                .origin = {.capture = cuda::capture_id(0, on)},
                .keep_values = keep_values,
                .may_wait = may_wait});
  }

  Reading read(Log& log) {
    return log.read([this](int /*device*/) { return stream; });
  }

  template <typename Body>
  std::shared_ptr<CUgraphExec_st> capture(const Body& body) {
    cudaGraph_t graph = nullptr;
    cudaGraphExec_t executable = nullptr;
    ok(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
    body();
    ok(cudaStreamEndCapture(stream, &graph));
    ok(cudaGraphGetNodes(graph, nullptr, &captured_nodes));
    ok(cudaGraphInstantiate(&executable, graph, 0));
    ok(cudaGraphDestroy(graph));
    return {executable, cudaGraphExecDestroy};
  }

  cudaStream_t stream = nullptr;
  std::size_t captured_nodes = 0;
};

void expect_alike(const Fingerprint& got, const Fingerprint& expected) {
  EXPECT_EQ(got.hash, expected.hash);
  EXPECT_EQ(got.nonfinite_hash, expected.nonfinite_hash);
  EXPECT_EQ(got.mask_hash, expected.mask_hash);
  EXPECT_EQ(got.nans, expected.nans);
  EXPECT_EQ(got.infinities, expected.infinities);
  EXPECT_EQ(got.largest, expected.largest);
  if (!std::isfinite(expected.norm)) return;
  EXPECT_NEAR(got.norm, expected.norm, 1e-6 * expected.norm);
  Fingerprint unequal = got;
  ++unequal.hash;  // Or the distance would be 0 whatever the sketches hold.
  EXPECT_LE(distance(expected, unequal).relative(), 1e-6);
}

TEST_F(CudaLog, AgreesWithTheCpuOnRandomBitsOfEveryTypeAndLayout) {
  struct Case {
    Shape shape;
    Shape strides;
    std::int64_t offset;
  };
  const std::vector<Case> cases = {{{}, {}, 0},
                                   {{0, 3}, {3, 1}, 0},
                                   {{4099}, {1}, 0},
                                   {{517}, {1}, 1},
                                   {{67, 131}, {1, 67}, 0},
                                   {{9, 24}, {40, 1}, 0},
                                   {{3, 5, 7}, {0, 15, 2}, 3}};
  std::mt19937 generator(0);  // NOLINT(*-random-generator-seed,cert-*): seeded on purpose.
  Log log;
  for (int type = 0; type <= static_cast<int>(DType::Complex128); ++type) {
    const auto dtype = static_cast<DType>(type);
    for (const Case& one : cases) {
      SCOPED_TRACE(std::string(info(dtype).name) + " " + ::testing::PrintToString(one.shape));
      std::int64_t last = one.offset;
      for (std::size_t i = 0; i < one.shape.size(); ++i) {
        last += std::max<std::int64_t>(one.shape[i] - 1, 0) * one.strides[i];
      }
      std::vector<std::uint8_t> bytes((last + 1) * info(dtype).size);
      for (std::uint8_t& byte : bytes) byte = generator();
      const auto device = upload(bytes);
      const std::size_t skip = one.offset * info(dtype).size;
      append(log, "x", {static_cast<char*>(device.get()) + skip, dtype, one.shape, one.strides},
             stream);
      const Reading reading = read(log);
      ASSERT_EQ(reading.records.size(), 1);
      const View host{bytes.data() + skip, dtype, one.shape, one.strides};
      expect_alike(reading.records[0].fingerprint, cpu::fingerprint(host));
      EXPECT_EQ(*reading.records[0].values, cpu::copy_values(host));
    }
  }
}

TEST_F(CudaLog, AgreesWithTheCpuWhenEveryWarpHasSeveralTiles) {
  Floats values = normal(3'300'007, 1);
  values[12'345] = -1e9F;
  values[2'000'000] = NAN;
  const auto device = upload(values);
  Log log;
  append(log, "x", {device.get(), DType::Float32, Shape{std::ssize(values)}, Shape{1}}, stream);
  expect_alike(read(log).records.at(0).fingerprint, fingerprint(values));
}

TEST_F(CudaLog, AgreesWithTheCpuOnOrdinary16BitValues) {
  std::mt19937 generator(0);  // NOLINT(*-random-generator-seed,cert-*): seeded on purpose.
  std::vector<std::uint16_t> bits(2'200'000);
  for (std::uint16_t& one : bits) one = generator() & (generator() % 9 == 0 ? 0x8000U : 0xBFFFU);
  const auto device = upload(bits);
  const std::vector<std::pair<Shape, Shape>> layouts = {{{100'003}, {1}},
                                                        {{30, 12, 64}, {64, 1920, 1}},
                                                        {{1030, 2056}, {1, 1030}},
                                                        {{1031, 2056}, {1, 1031}}};
  Log log;
  for (const DType dtype : {DType::BFloat16, DType::Float16}) {
    for (const auto& [shape, strides] : layouts) {
      SCOPED_TRACE(std::string(info(dtype).name) + " " + ::testing::PrintToString(shape));
      append(log, "x", {device.get(), dtype, shape, strides}, stream, false);
      expect_alike(read(log).records.at(0).fingerprint,
                   cpu::fingerprint({bits.data(), dtype, shape, strides}));
    }
  }
}

TEST_F(CudaLog, AgreesWithTheCpuOnLargeTensorsWhoseRowsAreNeighbours) {
  const std::vector<std::pair<Shape, Shape>> layouts = {
      {{1030, 2056}, {1, 1030}},              // Transposed, with a short last group of rows.
      {{2051, 1029}, {1, 2052}},              // Rows that start within chunks, and a short last.
      {{17, 140'001}, {1, 17}},               // Rows of several laps.
      {{16'000, 263}, {1, 16'000}},           // Rows that crowd a few residues.
      {{230, 48, 196}, {48L * 196, 1, 48}}};  // Channels-last.
  Floats values = normal(4'300'000, 4);
  Log log;
  for (const float odd_one : {-0.0F, -1e9F}) {
    values[1'000'001] = odd_one;
    const auto device = upload(values);
    for (const auto& [shape, strides] : layouts) {
      SCOPED_TRACE(::testing::PrintToString(shape));
      append(log, "x", {device.get(), DType::Float32, shape, strides}, stream, false);
      expect_alike(read(log).records.at(0).fingerprint,
                   cpu::fingerprint({values.data(), DType::Float32, shape, strides}));
    }
  }
}

class CudaNeighbours : public CudaLog {
 protected:
  static constexpr int kTensors = 130;  // More than one kernel takes.

  void SetUp() override {
    CudaLog::SetUp();
    if (stream != nullptr) device = upload(values);
  }

  // Of many sizes, some of them empty. Each has a twin, which is the same memory.
  static View view(const void* data, int number, Shape& shape) {
    static const Shape strides{1};
    const std::int64_t tensor = number / 2;
    shape = {tensor % 7 * tensor * 97};
    return {static_cast<const float*>(data) + 4 * tensor, DType::Float32, shape, strides};
  }

  void append_all(Log& log) {
    Shape shape;
    for (int i = 0; i < 2 * kTensors; ++i) {
      append(log, "x", view(device.get(), i, shape), stream, false, true);
    }
    log.flush();
  }

  void expect_all(const Reading& reading) const {
    ASSERT_EQ(reading.records.size(), 2 * kTensors);
    Shape shape;
    for (int i = 0; i < 2 * kTensors; ++i) {
      EXPECT_EQ(reading.records[i].order, i);
      expect_alike(reading.records[i].fingerprint, cpu::fingerprint(view(values.data(), i, shape)));
    }
  }

  Floats values = normal(80'000, 5);
  std::shared_ptr<void> device;
};

TEST_F(CudaNeighbours, ShareKernelsAndEntriesInAGraph) {
  Log log({.records = kTensors + 3});
  const auto graph = capture([&] { append_all(log); });
  EXPECT_EQ(captured_nodes, 2);
  for (int replay = 0; replay < 3; ++replay) {
    ok(cudaGraphLaunch(graph.get(), stream));
    expect_all(read(log));
  }
}

TEST_F(CudaNeighbours, ReadingsMayBeCollectedLater) {
  Log log({.records = 3 * kTensors});
  const auto on_stream = [this](int /*device*/) { return stream; };
  append_all(log);
  EXPECT_TRUE(log.cut(on_stream));
  append_all(log);
  EXPECT_FALSE(log.cut(on_stream));
  expect_all(log.collect());
  expect_all(log.collect());
}

TEST_F(CudaNeighbours, NothingThatMayWaitIsReadBeforeTheFlush) {
  Log log;
  Shape shape;
  for (int i = 0; i < 2 * kTensors; ++i) {
    append(log, "x", view(device.get(), i, shape), stream, false, true);
  }
  values = normal(values.size(), 9);
  ok(cudaMemcpyAsync(device.get(), values.data(), values.size() * sizeof(float), cudaMemcpyDefault,
                     stream));
  log.flush();
  expect_all(read(log));
}

TEST_F(CudaNeighbours, AKernelThatOnlyPartlyFitsCountsWhatItLost) {
  Log log({.records = 100});
  append_all(log);
  const Reading reading = read(log);
  EXPECT_EQ(reading.records.size(), 200);
  EXPECT_EQ(reading.lost, kTensors - 100);
}

TEST_F(CudaLog, RecordsOfTheHostKeepTheirPlacesAmongThoseOfTheDevice) {
  const Floats values = normal(8, 3);
  const auto device = upload(values);
  const Shape shape{8};
  const Shape strides{1};
  const std::vector<std::string> names{"host 0", "gpu 1", "host 2", "host 3", "gpu 4", "host 5"};
  Log log;
  for (const std::string& name : names) {
    if (name.starts_with("gpu")) {
      append(log, name.c_str(), {device.get(), DType::Float32, shape, strides}, stream, false,
             true);
    } else {
      log.append(
          {.site = {name, Kind::Value}, .view = {values.data(), DType::Float32, shape, strides}});
    }
  }
  log.flush();
  std::vector<std::string> seen;
  for (const Record& record : read(log).records) seen.push_back(record.site.name);
  EXPECT_EQ(seen, names);
}

TEST_F(CudaLog, MemoryIsReadAgainAfterAnyWork) {
  const auto device = upload(Floats{3, 4});
  Log log;
  const auto graph = capture([&] {
    append(log, "x", {device.get(), DType::Float32, Shape{2}, Shape{1}}, stream, false);
    ok(cudaMemsetAsync(device.get(), 0, sizeof(float), stream));
    append(log, "x", {device.get(), DType::Float32, Shape{2}, Shape{1}}, stream, false);
  });
  ok(cudaGraphLaunch(graph.get(), stream));
  const Reading reading = read(log);
  EXPECT_EQ(reading.records.at(0).fingerprint.norm, 5);
  EXPECT_EQ(reading.records.at(1).fingerprint.norm, 4);
}

TEST_F(CudaLog, TheNextKernelCannotOverwriteWhatAProbeIsStillReading) {
  constexpr std::int64_t kCount = 3'000'000;
  Floats masked = normal(kCount, 7);
  masked[5] = -1e9F;  // Its block reads twice.
  const std::array values{normal(kCount, 6), masked};
  const std::array sources{upload(values[0]), upload(values[1])};
  const auto buffer = upload(Floats(kCount));
  const Shape shape{kCount};
  const Shape strides{1};
  Log log;
  const auto graph = capture([&] {
    for (int i = 0; i < 4; ++i) {
      const cuda::Launch into{.values = static_cast<std::byte*>(buffer.get())};
      cuda::launch_copy({sources.at(i % 2).get(), DType::Float32, shape, strides}, into, 100,
                        stream);
      append(log, "x", {buffer.get(), DType::Float32, shape, strides}, stream, false);
    }
  });
  for (int replay = 0; replay < 2; ++replay) ok(cudaGraphLaunch(graph.get(), stream));
  const Reading reading = read(log);
  ASSERT_EQ(reading.records.size(), 8);
  for (int i = 0; i < 8; ++i)
    expect_alike(reading.records[i].fingerprint, fingerprint(values.at(i % 2)));
}

TEST_F(CudaLog, KeepsEveryReplayOfForkedStreamsInTheOrderOfEnqueueing) {
  const Floats values = normal(20'000, 2);
  const auto device = upload(values);
  const Shape shape{std::ssize(values)};
  const Shape strides{1};
  const View view{device.get(), DType::Float32, shape, strides};
  cudaStream_t side = nullptr;
  cudaEvent_t event = nullptr;
  ok(cudaStreamCreateWithFlags(&side, cudaStreamNonBlocking));
  ok(cudaEventCreateWithFlags(&event, cudaEventDisableTiming));
  Log log({.records = 16});  // It wraps around.
  const auto graph = capture([&] {
    ok(cudaEventRecord(event, stream));
    ok(cudaStreamWaitEvent(side, event));
    for (int i = 0; i < 4; ++i)
      append(log, i % 2 == 0 ? "a" : "b", view, i % 2 == 0 ? stream : side);
    ok(cudaEventRecord(event, side));
    ok(cudaStreamWaitEvent(stream, event));
  });
  for (int round = 0; round < 3; ++round) {
    for (int i = 0; i < 3; ++i) ok(cudaGraphLaunch(graph.get(), stream));
    const Reading reading = read(log);
    ASSERT_EQ(reading.records.size(), 12);
    for (int i = 0; i < 12; ++i) {
      const Record& record = reading.records[i];
      EXPECT_EQ(record.replay, 3 * round + i / 4 + 1);
      EXPECT_EQ(record.order, i % 4);
      EXPECT_EQ(record.invocation, i % 4 / 2);
      expect_alike(record.fingerprint, fingerprint(values));
    }
  }
  ok(cudaEventDestroy(event));
  ok(cudaStreamDestroy(side));
}

TEST_F(CudaLog, CountsWhatItHadNoRoomForAndRecovers) {
  const auto device = upload(Floats{1, 2, 3});
  Log log({.records = 4, .value_bytes = 0, .value_replays = 2});
  const auto graph = capture(
      [&] { append(log, "x", {device.get(), DType::Float32, Shape{3}, Shape{1}}, stream); });
  for (int i = 0; i < 7; ++i) ok(cudaGraphLaunch(graph.get(), stream));
  const Reading full = read(log);
  EXPECT_EQ(full.records.size(), 4);
  EXPECT_EQ(full.lost, 3);
  EXPECT_EQ(full.lost_values, 2);

  ok(cudaGraphLaunch(graph.get(), stream));
  const Reading next = read(log);
  EXPECT_EQ(next.lost + next.lost_values, 0);
  EXPECT_EQ(next.records.at(0).replay, 8);
  EXPECT_NE(next.records.at(0).values, nullptr);
}

TEST_F(CudaLog, AGraphOutlivesItsLog) {
  const auto device = upload(normal(20'000, 3));
  auto log = std::make_unique<Log>();
  const auto graph = capture(
      [&] { append(*log, "x", {device.get(), DType::Float32, Shape{20'000}, Shape{1}}, stream); });
  log.reset();
  cuda::free_retired();
  for (int i = 0; i < 3; ++i) ok(cudaGraphLaunch(graph.get(), stream));
  EXPECT_EQ(cudaStreamSynchronize(stream), cudaSuccess);
}

}  // namespace
}  // namespace gradaudit::testing
