// Audits a torch::nn::Module without Python: audit_example CONFIG.yaml [MISTAKE]
// The mistakes are --scheduled, --undivided, and --dropout, which makes a whole batch incomparable.
#include <gradaudit/gradaudit.h>
#include <torch/nn/modules/linear.h>
#include <torch/optim/sgd.h>

#include <iostream>

namespace {

struct Network : torch::nn::Module {
  torch::nn::Linear fc1 = register_module("fc1", torch::nn::Linear(8, 32));
  torch::nn::Linear fc2 = register_module("fc2", torch::nn::Linear(32, 4));
};

void train(gradaudit::Run& run, int parts, std::string_view mistake) {
  const auto model = std::make_shared<Network>();
  model->to(run.device());
  torch::optim::SGD optimizer(model->parameters(), torch::optim::SGDOptions(0.1));
  run.watch(model);

  // Twice, since on a CPU a single layer draws the same masks however the batch is split.
  const auto dropped = [&](const torch::Tensor& x) {
    return mistake == "--dropout" ? torch::dropout(torch::dropout(x, 0.1, true), 0.1, true) : x;
  };

  // A graph reads and writes fixed memory, so each batch is copied into this.
  const torch::Tensor batch = torch::empty({16, 8}, run.device());
  const auto step = run.capture([&] {
    optimizer.zero_grad();
    for (const torch::Tensor& x : batch.chunk(parts)) {
      const torch::Tensor hidden = run.probe(dropped(model->fc1(x).tanh()), "hidden");
      (model->fc2(hidden).square().mean() / (mistake == "--undivided" ? 1 : parts)).backward();
    }
    optimizer.step();
  });

  for (int index = 0; index < 6; ++index) {
    if (index == 4 && mistake == "--scheduled") optimizer.param_groups()[0].options().set_lr(0.01);
    run.step([&] {
      batch.copy_(torch::randn({16, 8}));
      step();
    });
  }
}

}  // namespace

int main(int count, char** arguments) try {
  if (count < 2) throw std::invalid_argument("usage: audit_example CONFIG.yaml [MISTAKE]");
  const std::filesystem::path config = arguments[1];
  const std::string_view mistake = count > 2 ? arguments[2] : "";
  gradaudit::Loop whole;
  if (config.stem() == "accumulation") whole = [&](gradaudit::Run& run) { train(run, 1, mistake); };

  const gradaudit::Result result =
      gradaudit::audit([&](gradaudit::Run& run) { train(run, 2, mistake); }, config, whole);
  std::cout << result.text << '\n';
  return result.exit_status;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 2;
}
