"""The subcommands, each with `configure` and `main`. They import torch only when they run."""
