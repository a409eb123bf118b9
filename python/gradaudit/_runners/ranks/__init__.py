"""Audits whose loop runs on several ranks of torch.distributed."""
