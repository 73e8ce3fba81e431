"""Text to tokens and back, and the tokens that end an answer, as a checkpoint's own files have them."""

from collections.abc import Sequence
from dataclasses import dataclass

from pydantic import BaseModel, ValidationError
from tokenizers import Tokenizer

from npulab.compiler.frontend.language.config import read_json
from npulab.compiler.frontend.language.graphs import LanguageModel
from npulab.simulator.errors import InputError, describe_invalid
from npulab.simulator.reading import reading

TOKENIZER, GENERATION_CONFIG = "tokenizer.json", "generation_config.json"


@dataclass(frozen=True)
class Ending:
    tokens: Sequence[int]
    """The tokens after which a sequence is finished."""
    padding: int
    """What a finished sequence gets while others go on."""

    def cut(self, answer: list[int]) -> list[int]:
        """An answer up to its end token, without the padding after that."""
        return next((answer[: at + 1] for at, token in enumerate(answer) if token in self.tokens), answer)


class _SpecialTokens(BaseModel):
    eos_token_id: int | list[int] | None = None
    pad_token_id: int | None = None


def ending_of(model: LanguageModel) -> Ending:
    file = model.find(GENERATION_CONFIG)
    try:
        special = _SpecialTokens.model_validate(read_json(file) if file else model.config.model_dump())
    except ValidationError as error:
        raise InputError(f"{file} is damaged: {describe_invalid(error)}") from None
    ends = [special.eos_token_id] if isinstance(special.eos_token_id, int) else special.eos_token_id or []
    return Ending(ends, next(iter(ends), 0) if special.pad_token_id is None else special.pad_token_id)


def tokenizer_of(model: LanguageModel) -> Tokenizer | None:
    if not (file := model.find(TOKENIZER)):
        return None
    try:
        tokenizer = Tokenizer.from_file(str(reading(file)))
    except Exception as error:  # the library raises nothing narrower
        raise InputError(f"{file} is damaged: {error}") from None
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer
