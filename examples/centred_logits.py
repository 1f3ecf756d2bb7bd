"""An extra loss with a metric: keep each token's mean logit near zero.

The softmax ignores that mean, so nothing else stops it from drifting.

./run_train.sh --plugin examples/centred_logits.py --training.extra_losses=centred_logits
"""

from pydantic import NonNegativeFloat

from titanlite import extend
from titanlite.extend import Config, ForwardContext, LossInputs


class CentredLogits(extend.Section):
    coeff: NonNegativeFloat = 1e-2
    """The weight of the squared mean logit."""


def centred_logits(inputs: LossInputs, context: ForwardContext, config: Config) -> None:
    # The mean of the logits is the logit of the mean row, so the logits need not exist.
    mean_logit = (inputs.hidden @ inputs.weight.mean(0)).float()
    context.add_loss("centred_logits_loss", mean_logit.square(), CentredLogits.of(config).coeff)
    context.add_metric("mean_logit", mean_logit)


extend.register_section("centred_logits", CentredLogits)
# It treats each token on its own, so it is right on any run of a row's tokens.
per_token = extend.Sharding(context_parallel=True, tensor_parallel=True)
extend.register_loss("centred_logits", centred_logits, per_token)
