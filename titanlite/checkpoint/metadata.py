"""What a model says of itself that changes no logit: its length, stop ids and chat template.

It is read from a Hugging Face folder, kept in each checkpoint's state.json, and exported again.
"""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

from titanlite.checkpoint import mtp_layers, store
from titanlite.checkpoint.adapted import Adapted
from titanlite.checkpoint.weights import WeightSource
from titanlite.config.load import read_json
from titanlite.data.chat_template import ChatTemplate, read_chat_template
from titanlite.data.tokenizer import Tokenizer, load_tokenizer
from titanlite.errors import UserError
from titanlite.models import hf
from titanlite.models.family import Json
from titanlite.nn.config import ModelConfig

log = logging.getLogger(__name__)

STATE_KEY = "metadata"
GENERATION_CONFIG = "generation_config.json"
LENGTH, BOS, EOS = "max_position_embeddings", "bos_token_id", "eos_token_id"
SPECIAL_IDS = (BOS, EOS, "pad_token_id")

# These keys are about the files that were read, or spell the RoPE in a way that would override ours.
NEVER_KEPT = frozenset(
    {"auto_map", "custom_pipelines", "transformers_version", "transformers_weights"}
    | {"quantization_config", "dtype", "torch_dtype", "num_mtp_layers", mtp_layers.CONFIG_KEY}
    | {"rope_parameters", "original_max_position_embeddings"}
    | {"mtp_num_hidden_layers", "mtp_use_dedicated_embeddings"}
)
# Any other key of a config.json may restate the shape, and is wrong once a run has changed that.
TRUE_OF_ANY_SHAPE = frozenset(
    {LENGTH, *SPECIAL_IDS, "initializer_range", "use_cache"}
    | {"router_aux_loss_coef", "output_router_logits", "aux_loss_alpha", "seq_aux"}
    | {"do_sample", "temperature", "top_k", "top_p", "repetition_penalty", "max_length"}
)
ENDINGS_OF_ID_KEYS = ("_id", "_ids", "suppress_tokens", "sequence_bias")


@dataclass(frozen=True)
class Metadata:
    config: Json = field(default_factory=dict)
    """Keys of config.json. On export, the family writes those of the shape anew."""
    generation: Json | None = None
    """The content of generation_config.json, if the model has one."""
    chat_template: ChatTemplate | None = None

    @property
    def stop_ids(self) -> set[int]:
        return set(self._ids(EOS))

    def added_to(self, config: Json) -> Json:
        """Return the config.json that a family wrote, with all that the family cannot know."""
        kept = {k: v for k, v in self.config.items() if k in TRUE_OF_ANY_SHAPE or k not in config}
        return config | kept

    def with_missing_ids(self, tokenizer: Tokenizer) -> "Metadata":
        """Take the first and last token from the tokenizer, unless the model names its own."""
        config, generation = {BOS: tokenizer.bos} | self.config, self.generation
        if not _as_list(config.get(EOS)):
            config[EOS] = tokenizer.eos
        if generation is not None and not _as_list(generation.get(EOS)):
            generation = generation | {EOS: config[EOS]}
        return replace(self, config=config, generation=generation)

    def trained(self, seq_len: int, is_reshaped: bool) -> "Metadata":
        kept = {k: v for k, v in self.config.items() if k in TRUE_OF_ANY_SHAPE or not is_reshaped}
        return replace(self, config=kept | {LENGTH: max(seq_len, kept.get(LENGTH) or 0)})

    def stopping_at(self, token: int) -> "Metadata":
        """Add a stop id to the list that transformers uses, if the model names any."""
        stated = _as_list((self.generation or {}).get(EOS))
        stops = stated or _as_list(self.config.get(EOS))
        if not stops or token in stops:
            return self
        if self.generation is None:
            return replace(self, config=self.config | {EOS: [*stops, token]})
        return replace(self, generation=self.generation | {EOS: [*stops, token]})

    def without_tokens(self) -> "Metadata":
        def kept(settings: Json) -> Json:
            return {k: v for k, v in settings.items() if not k.endswith(ENDINGS_OF_ID_KEYS)}

        return Metadata(kept(self.config), self.generation and kept(self.generation))

    def suits(self, tokenizer: Tokenizer, source: WeightSource) -> bool:
        """Whether the special ids are the same tokens in `tokenizer` as in the source's own."""
        ids = self._ids(*SPECIAL_IDS)
        if not ids and not self.chat_template:
            return True
        try:
            own = load_tokenizer(str(source.tokenizer_path))
        except UserError:
            return True  # Weights that come with no tokenizer are taken to be of the job's.
        known = [token for token in (*ids, own.eos) if 0 <= token < own.vocab_size]
        return all(own.decode([token]) == tokenizer.decode([token]) for token in known)

    def _ids(self, *keys: str) -> list[int]:
        files = (self.config, self.generation or {})
        return [token for file in files for key in keys for token in _as_list(file.get(key))]


def read_metadata(source: WeightSource) -> Metadata:
    if store.is_ours(source.path) and (saved := store.read_state(source.path).get(STATE_KEY)):
        found = Metadata(**saved)  # A later phase may have had longer rows.
        return found.trained(source.seq_len, is_reshaped=False) if source.seq_len else found
    # What is left is another tool's folder, or a checkpoint of the first release.
    if isinstance(source, Adapted):
        found, shape = read_metadata(source.base), source.base.config
    else:
        found, shape = _read_folder(source.path), source.config
    if source.seq_len is None:
        return found
    return found.trained(source.seq_len, _differ(shape, source.config))


def metadata_of_run(
    source: WeightSource | None, model: ModelConfig, tokenizer: Tokenizer, seq_len: int
) -> Metadata:
    """Return what is true of `model` once it has been trained from `source`, or from scratch."""
    if source is None:
        return Metadata({LENGTH: seq_len})
    found = read_metadata(source).trained(seq_len, _differ(source.config, model))
    if found.suits(tokenizer, source):
        return found.stopping_at(tokenizer.eos)  # Training ends each document with that token.
    log.warning(
        "The special tokens of %s have other ids in this job's tokenizer, so the run does not keep "
        "its token ids or its chat template.",
        source.path,
    )
    return found.without_tokens()


def _read_folder(folder: Path) -> Metadata:
    config = _read_settings(folder / "config.json", hf.text_model) or {}
    kept = {k: v for k, v in config.items() if k not in NEVER_KEPT and not k.startswith("_")}
    try:
        generation = _read_settings(folder / GENERATION_CONFIG)
    except UserError as error:
        log.warning("%s Until then, its stop ids and defaults are left out.", error)
        generation = None
    return Metadata(kept, generation, read_chat_template(folder))


def _read_settings(file: Path, part: Callable[[Json], Json] = dict) -> Json | None:
    if not file.exists():
        return None
    settings = part(read_json(file))
    for key in SPECIAL_IDS:
        if any(type(token) is not int for token in _as_list(settings.get(key))):
            raise UserError(f"{file}: {key} is {settings[key]!r}. Make it an id or a list of ids.")
    if isinstance(length := settings.get(LENGTH), float) and length.is_integer():
        length = settings[LENGTH] = int(length)
    if length is not None and (type(length) is not int or length < 1):
        raise UserError(f"{file}: {LENGTH} is {length!r}. Make it a positive integer.")
    return settings


def _as_list(ids: int | list[int] | None) -> list[int]:
    if ids is None:
        return []
    return ids if isinstance(ids, list) else [ids]


def _differ(a: ModelConfig, b: ModelConfig) -> bool:
    return bool(a.differences(b).keys() - {"mask_documents", "mtp_layers"})
