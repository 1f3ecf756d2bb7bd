"""Whether weights that learned one tokenizer can be fed by another, judged by what the two do."""

import numpy as np

from titanlite.data.tokenizer_base import VARIED_TEXT, Tokenizer

IDS_A_TEXT = 32


def difference(theirs: Tokenizer, ours: Tokenizer) -> str | None:
    """Describe one difference, if there is one. The file's form and tokens added at the end are none.

    Both tokenize varied text, and text that is spelled from every ordinary token of `theirs`.
    """
    if theirs.fingerprint == ours.fingerprint:
        return None
    for name, token in sorted(ours.specials.items(), key=lambda item: item[1]):
        if (known := theirs.specials.get(name, token)) != token:
            return f"{name} was the id {known} and is {token}"
    texts = [*VARIED_TEXT.splitlines(keepends=True), *_vocabulary_as_text(theirs, ours)]
    pairs = zip(texts, theirs.encode_batch(texts), ours.encode_batch(texts), strict=True)
    for text, before, now in pairs:
        if not np.array_equal(before, now):
            shared = min(len(before), len(now))
            at = next((n for n in range(shared) if before[n] != now[n]), max(0, shared - 1))
            was, has = before[at : at + 3].tolist(), now[at : at + 3].tolist()
            return f"{theirs.decode(was) or text[:20]!r} was the ids {was} and now starts {has}"
    return None


def _vocabulary_as_text(theirs: Tokenizer, ours: Tokenizer) -> list[str]:
    # One form may mark an added token as special where another does not.
    special = {i for name, i in ours.specials.items() if theirs.decode([i]) == name}
    ids = sorted(set(range(theirs.vocab_size)) - special - set(theirs.specials.values()))
    return [theirs.decode(ids[n : n + IDS_A_TEXT]) for n in range(0, len(ids), IDS_A_TEXT)]
