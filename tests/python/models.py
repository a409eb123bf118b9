"""Stock architectures at small sizes, each with a loss on a batch of tokens."""

import torch
import transformers
from torch import nn
from torch.nn import functional as F

VOCABULARY = 96
SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}


def language_loss(model, tokens):
    return model(input_ids=tokens, labels=tokens).loss


def gpt2():
    config = transformers.GPT2Config(
        vocab_size=VOCABULARY, n_positions=16, bos_token_id=0, eos_token_id=0, **SIZES
    )
    return transformers.GPT2LMHeadModel(config), language_loss


def llama():
    config = transformers.LlamaConfig(
        vocab_size=VOCABULARY, intermediate_size=64, num_key_value_heads=2, **SIZES
    )
    return transformers.LlamaForCausalLM(config), language_loss


def bert():
    config = transformers.BertConfig(vocab_size=VOCABULARY, intermediate_size=64, **SIZES)
    return transformers.BertForMaskedLM(config), language_loss


def t5():
    config = transformers.T5Config(
        vocab_size=VOCABULARY, d_model=32, d_kv=8, d_ff=64, num_layers=2, num_heads=4
    )

    def loss(model, tokens):
        return model(input_ids=tokens, decoder_input_ids=tokens.roll(1, 1), labels=tokens).loss

    return transformers.T5ForConditionalGeneration(config), loss


def resnet():
    config = transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1], layer_type="basic", num_labels=4
    )

    def loss(model, tokens):
        rows = tokens.float().sin()
        images = (rows[:, None, :, None] * rows[:, None, None, :]).repeat(1, 3, 1, 1)
        return F.cross_entropy(model(images).logits, tokens[:, 0] % 4)

    return transformers.ResNetForImageClassification(config), loss


class Lstm(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, 16)
        self.lstm = nn.LSTM(16, 24, num_layers=2, batch_first=True)
        self.head = nn.Linear(24, VOCABULARY)

    def forward(self, tokens):
        return self.head(self.lstm(self.embed(tokens))[0])


def next_token_loss(model, tokens):
    return F.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())


def lstm():
    return Lstm(), next_token_loss


STOCK = {make.__name__: make for make in (gpt2, llama, bert, t5, resnet, lstm)}


def token_batches(device, count=5):
    generator = torch.Generator().manual_seed(2)
    for _ in range(count):
        yield torch.randint(VOCABULARY, (4, 16), generator=generator).to(device)
