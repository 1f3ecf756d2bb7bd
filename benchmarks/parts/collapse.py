"""A plug-in that makes the routers collapse, and recover later, for `python -m benchmarks routing`."""

from titanlite.extend import Callback, Router, register_callback

HELD_STEPS = FADING_STEPS = 40


def _favour_first_experts(callback: Callback, amount: float) -> None:
    """No score is above 1, so that much bias sends every token to the same experts."""
    for router in callback.run.model.modules():
        if isinstance(router, Router):
            router.expert_bias[: router.config.top_k] += amount


class Collapse(Callback):
    def on_save(self, step: int) -> None:
        _favour_first_experts(self, 1)


class Recover(Callback):
    def on_start(self, step: int) -> None:
        self.fading = range(step + HELD_STEPS, step + HELD_STEPS + FADING_STEPS)

    def after_update(self, step: int) -> None:
        if step in self.fading:
            _favour_first_experts(self, -1 / FADING_STEPS)


register_callback("collapse", Collapse)
register_callback("recover", Recover)
