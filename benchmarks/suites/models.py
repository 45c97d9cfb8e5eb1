"""The shapes of real models."""

from benchmarks.attention import Attention, Shape
from benchmarks.case import Case
from benchmarks.suites import card
from benchmarks.suites.common import HOPPER_PEERS, attention_case, random_lengths

_MODELS = {
    "Grouped, 32/8": Attention(Shape.of(B=2, T=8192, N=32, K=8, H=128), causal=True),
    "Grouped, 64/8": Attention(Shape.of(B=2, T=4096, N=64, K=8, H=128), causal=True),
    "Heads of 80": Attention(Shape.of(B=8, T=2048, N=32, H=80), causal=True),
    "Heads of 96": Attention(Shape.of(B=4, T=4096, N=32, H=96), causal=True),
    "Heads of 192/128": Attention(Shape.of(B=4, T=4096, N=16, H=192, Hv=128), causal=True),
    "ViT": Attention(Shape.of(B=256, T=197, N=12, H=64)),
    "BERT, padded": Attention(Shape.of(B=64, T=512, N=12, H=64), lengths=random_lengths(64, 512)),
    "Cross, 77 keys": Attention(Shape.of(B=16, T=4096, S=77, N=10, H=64)),
    "Cross, 128 queries": Attention(Shape.of(B=4, T=128, S=32768, N=16, H=128)),
    "Short grouped rows": Attention(Shape.of(B=64, T=256, N=32, K=8, H=128), causal=True),
    "Heads of 32": Attention(Shape.of(B=8, T=10_000, N=6, H=32)),
    "Multi-query, 256": Attention(Shape.of(B=4, T=2048, N=8, K=1, H=256), causal=True),
    "Whisper's encoder": Attention(Shape.of(B=8, T=1500, N=20, H=64)),
    "Video diffusion": Attention(Shape.of(B=1, T=32_760, N=12, H=128)),
    "DiT, heads of 72": Attention(Shape.of(B=128, T=256, N=16, H=72)),
}


def cases() -> list[Case]:
    models = [attention_case(name, each, HOPPER_PEERS) for name, each in _MODELS.items()]
    return [*models, card.MATMUL]
