"""A small causal, pre-norm transformer language model. Shapes: B sequences, T positions."""

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention


class Attention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.query_key_value = nn.Linear(width, 3 * width)
        self.output = nn.Linear(width, width)

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = self.query_key_value(x).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        mixed = scaled_dot_product_attention(query, key, value, is_causal=True)
        output: Tensor = self.output(mixed.transpose(1, 2).flatten(2))
        return output


class Block(nn.Module):
    def __init__(self, width: int, heads: int, hidden: int) -> None:
        super().__init__()
        self.attention_norm = nn.LayerNorm(width)
        self.attention = Attention(width, heads)
        self.ffn_norm = nn.LayerNorm(width)
        self.up = nn.Linear(width, hidden)
        self.activation = nn.GELU()
        self.down = nn.Linear(hidden, width)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attention(self.attention_norm(x))
        update: Tensor = self.down(self.activation(self.up(self.ffn_norm(x))))
        return torch.add(x, update)


class Transformer(nn.Module):
    """Maps tokens (B, T) to next-token logits (B, T, vocabulary). Each FFN is `expansion` times as wide."""

    def __init__(
        self, *, width: int, layers: int, heads: int, expansion: int, sequence: int, vocabulary: int = 256
    ) -> None:
        super().__init__()
        self.tokens = nn.Embedding(vocabulary, width)
        self.positions = nn.Embedding(sequence, width)
        self.blocks = nn.Sequential(*(Block(width, heads, expansion * width) for _ in range(layers)))
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, vocabulary)

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.tokens(tokens) + self.positions(torch.arange(tokens.shape[1], device=tokens.device))
        logits: Tensor = self.head(self.norm(self.blocks(x)))
        return logits

    def norms(self) -> list[nn.Module]:
        """The layers whose outputs are the regularizer's sites."""
        return [module for module in self.modules() if isinstance(module, nn.LayerNorm)]

    def ffn_activations(self) -> list[nn.Module]:
        """For each block, the layer whose output is its wide activation."""
        return [block.activation for block in self.blocks if isinstance(block, Block)]
