"""The sources that a run and its parents have read, so that a branch finds their positions."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from titanlite.data import timeline
from titanlite.data.corpus import Corpus
from titanlite.train.data_hashes import has_same_tokens


class KnownSources(NamedTuple):
    sources: list[dict[str, Any]]
    """Each one's content and held-out size, by slot. Some may no longer be in the mix."""
    slots: list[int]
    """The slot of each source that the config lists."""

    @staticmethod
    def of_new_run(corpus: Corpus) -> "KnownSources":
        return KnownSources([], []).with_new_ones(corpus)

    @staticmethod
    def of(state: Mapping[str, Any]) -> "KnownSources":
        if saved := state.get(timeline.STATE_KEY):
            return KnownSources(saved["sources"], saved["slots"])
        listed = state["data"]["sources"]
        sources = [{key: each[key] for key in ("content", "held_out")} for each in listed]
        return KnownSources(sources, list(range(len(sources))))

    def with_new_ones(self, corpus: Corpus) -> "KnownSources":
        """For a config that lists the same sources first, and perhaps more after them."""
        return self._assigned(corpus, dict(enumerate(self.slots)))

    def in_branch(self, state: Mapping[str, Any], corpus: Corpus) -> "KnownSources":
        """For a config that lists any sources, in any order. They are known by their tokens."""
        found: dict[int, int] = {}
        for number, source in enumerate(corpus.sources):
            for before in sorted(range(len(self.slots)), key=lambda before: before != number):
                if self.slots[before] not in found.values() and has_same_tokens(
                    state, before, source
                ):
                    found[number] = self.slots[before]
                    break
        return self._assigned(corpus, found)

    def by_slot(self, quotas: Sequence[int]) -> tuple[int, ...]:
        given = dict(zip(self.slots, quotas, strict=True))
        return tuple(given.get(slot, 0) for slot in range(len(self.sources)))

    def _assigned(self, corpus: Corpus, found: Mapping[int, int]) -> "KnownSources":
        """A source that is not `found` takes the slot that it had before it was dropped, or a new one."""
        sources, slots = list(self.sources), []
        dropped = [slot for slot in range(len(sources)) if slot not in self.slots]
        for number, source in enumerate(corpus.sources):
            again = (s for s in dropped if sources[s] == source.identity and s not in slots)
            slots.append(found[number] if number in found else next(again, len(sources)))
            sources[slots[-1] : slots[-1] + 1] = [source.identity]
        return KnownSources(sources, slots)
