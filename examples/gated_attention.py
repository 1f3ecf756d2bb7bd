"""Another attention: a sigmoid gate on each head's output (Qiu et al., 2025, arXiv:2505.06708).

./run_train.sh --plugin examples/gated_attention.py --model.args.mixers=gated
"""

from torch import Tensor

from titanlite import extend
from titanlite.extend import ForwardContext, Linear, MixerConfig, Sharding


class GatedAttention(extend.GroupedQueryAttention):
    # Without this it still trains, under every kind of parallelism but these two.
    sharding = Sharding(
        context_parallel=True,
        tensor_parallel=True,
        by_output=("wq", "wk", "wv", "wg", "sinks"),
        by_input="wo",
    )

    def __init__(self, config: MixerConfig) -> None:
        super().__init__(config)
        self.wg = Linear(config.dim, config.n_heads * config.head_dim, config.input_std)

    def forward(self, x: Tensor, context: ForwardContext) -> Tensor:
        q = self.wq(x).unflatten(-1, (-1, self.head_dim))
        k = self.wk(x).unflatten(-1, (-1, self.head_dim))
        v = self.wv(x).unflatten(-1, (-1, self.head_dim))
        q = context.rotate(self.q_norm(q))
        k = context.rotate(self.k_norm(k))
        heads = self.attend(q, k, v, context, self.sinks)
        return self.wo(heads.flatten(2) * self.wg(x).sigmoid())

    # A gate sees only its own token, so attention's cache is still all that generation needs.
    def new_cache(self, length: int, like: Tensor) -> tuple[Tensor, ...]:
        return self.attend.new_cache(length, like)


extend.register_mixer("gated", GatedAttention)
