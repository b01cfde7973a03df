"""Converting a student's tokenizer to a self-contained tokenizer.json, with text cleaning, truncation and padding."""

import html
import json
import re
import string
from pathlib import Path
from typing import Any

import ftfy.chardata
import torch
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from torch import Tensor

from loopclip.runtime.errors import UserError

TOKENIZER_FILENAME = "tokenizer.json"
PROBE_TEXTS = [
    "a dog",
    "Two people walk past a red-brick church, in the RAIN!",
    "",
    "naïve café's no_3 & 42",
    "very long " * 600,
]
# Only for comparing token ids: open_clip runs ftfy in any export, even of a student whose tokenizer does not.
MALFORMED_PROBE_TEXT = "  naïve café’s no_3 &amp; “ﬁve”\t42 "
# "&amp;" is listed twice, because open_clip unescapes twice.
HTML_ENTITIES = ("&amp;", "&amp;", "&lt;", "&gt;", "&quot;", "&apos;", "&#39;", "&#x27;", "&nbsp;")
PUNCTUATION_PATTERN = f"[{re.escape(string.punctuation)}]"


class UnsupportedTokenizerError(UserError):
    def __init__(self) -> None:
        super().__init__(
            "No tokenizer.json gives the ids of this student's tokenizer. Use --format open_clip, or --towers vision."
        )


def write_tokenizer(tokenizer: Any, directory: Path, attends_to_padding: bool = True) -> None:
    """Write `tokenizer` into `directory` as tokenizer.json, with a config that makes transformers load it unchanged.

    If `attends_to_padding`, transformers' processor produces no attention mask.
    """
    converted = _convert_tokenizer(tokenizer)
    texts = [*PROBE_TEXTS, MALFORMED_PROBE_TEXT]
    if not torch.equal(tokenize_texts(converted, texts), tokenizer(texts)):
        raise UnsupportedTokenizerError
    directory.mkdir(exist_ok=True)
    converted.save(str(directory / TOKENIZER_FILENAME), pretty=False)
    # transformers would split "!", CLIP's padding, from any text if it were named as the padding token.
    pad_id = tokenizer.eot_token_id if tokenizer.pad_token_id is None else tokenizer.pad_token_id
    special_tokens = {"bos_token": tokenizer.sot_token_id, "eos_token": tokenizer.eot_token_id, "pad_token": pad_id}
    config: dict[str, Any] = {
        name: converted.id_to_token(token_id) for name, token_id in special_tokens.items() if token_id is not None
    }
    config |= {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "model_max_length": tokenizer.context_length,
        "model_input_names": ["input_ids"] if attends_to_padding else ["input_ids", "attention_mask"],
        "split_special_tokens": not converted.get_added_tokens_decoder(),
    }
    (directory / "tokenizer_config.json").write_text(json.dumps(config, indent=2), encoding="utf-8")


def tokenize_texts(tokenizer: Tokenizer, texts: list[str]) -> Tensor:
    return torch.tensor([encoding.ids for encoding in tokenizer.encode_batch(texts)])


def _convert_tokenizer(tokenizer: Any) -> Tokenizer:
    wrapped_tokenizer = getattr(tokenizer, "tokenizer", None)
    if type(tokenizer).__name__ == "SimpleTokenizer":
        converted = _convert_clip_tokenizer(tokenizer)
    elif hasattr(wrapped_tokenizer, "backend_tokenizer"):
        converted = _convert_transformers_tokenizer(tokenizer)
    elif type(wrapped_tokenizer).__name__ == "SiglipTokenizer":
        converted = _convert_siglip_tokenizer(wrapped_tokenizer)
    else:
        raise UnsupportedTokenizerError
    existing_normalizers = [] if converted.normalizer is None else [converted.normalizer]
    converted.normalizer = normalizers.Sequence(
        [*_build_cleaning_normalizers(tokenizer.clean_fn), *existing_normalizers]
    )
    pad_id = tokenizer.pad_token_id or 0
    converted.enable_truncation(tokenizer.context_length)
    converted.enable_padding(length=tokenizer.context_length, pad_id=pad_id, pad_token=converted.id_to_token(pad_id))
    return converted


def _convert_clip_tokenizer(tokenizer: Any) -> Tokenizer:
    converted = Tokenizer(models.BPE(tokenizer.encoder, list(tokenizer.bpe_ranks), end_of_word_suffix="</w>"))
    converted.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(tokenizer.pat.pattern), "removed", invert=True),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    converted.decoder = decoders.Sequence([decoders.ByteLevel(), decoders.Replace("</w>", " ")])
    converted.add_special_tokens([tokenizer.decoder[token_id] for token_id in tokenizer.all_special_ids])
    _set_special_token_template(converted, tokenizer.sot_token_id, tokenizer.eot_token_id)
    return converted


def _convert_transformers_tokenizer(tokenizer: Any) -> Tokenizer:
    fields = json.loads(tokenizer.tokenizer.backend_tokenizer.to_str())
    # A cleaned text cannot contain a token that cleaning changes. If kept, SigLIP's "</s>" would match every "s".
    fields["added_tokens"] = [
        token
        for token in fields["added_tokens"]
        if tokenizer.clean_fn(token["content"]) == token["content"] or token["content"].isspace()
    ]
    converted = Tokenizer.from_str(json.dumps(fields))
    if tokenizer.strip_sep_token:
        _set_special_token_template(converted, tokenizer.sot_token_id, tokenizer.pad_token_id)
    return converted


def _convert_siglip_tokenizer(tokenizer: Any) -> Tokenizer:
    """Convert a `SiglipTokenizer`, which uses sentencepiece with its own text cleaning and has no tokenizer.json."""
    from sentencepiece.sentencepiece_model_pb2 import ModelProto  # type: ignore[attr-defined]

    proto = ModelProto.FromString(tokenizer.sp_model.serialized_model_proto())
    pieces = [(piece.piece, piece.score) for piece in proto.pieces]
    converted = Tokenizer(models.Unigram(pieces, tokenizer.sp_model.unk_id(), proto.trainer_spec.byte_fallback))
    steps = [
        *(_build_lowercase_normalizers() if tokenizer.do_lower_case else ()),
        _build_regex_normalizer(PUNCTUATION_PATTERN, ""),
    ]
    charsmap = proto.normalizer_spec.precompiled_charsmap
    if charsmap:
        steps.append(normalizers.Precompiled(charsmap))
    converted.normalizer = normalizers.Sequence(steps)
    converted.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()])
    converted.decoder = decoders.Metaspace()
    _set_special_token_template(converted, None, tokenizer.eos_token_id)
    return converted


def _set_special_token_template(converted: Tokenizer, start_id: int | None, end_id: int) -> None:
    """Make `converted` put `start_id`, if there is one, before each text and `end_id` after it."""
    special_tokens = {
        converted.id_to_token(token_id): token_id for token_id in (start_id, end_id) if token_id is not None
    }
    template = [*([] if start_id is None else [converted.id_to_token(start_id)]), "$A", converted.id_to_token(end_id)]
    converted.post_processor = processors.TemplateProcessing(
        single=template, special_tokens=list(special_tokens.items())
    )


def _build_ftfy_normalizers() -> list[Any]:
    """Reproduce open_clip's use of ftfy, except for decoding mojibake and the rarer HTML entities."""
    replacements = ftfy.chardata.LIGATURES | ftfy.chardata.WIDTH_MAP
    control_characters = "".join(f"\\x{{{code:x}}}" for code in ftfy.chardata.CONTROL_CHARS)
    return [
        *(normalizers.Replace(entity, html.unescape(entity)) for entity in HTML_ENTITIES),
        *(
            normalizers.Replace(chr(code), replacement)
            for code, replacement in replacements.items()
            if replacement != chr(code)
        ),
        _build_regex_normalizer(ftfy.chardata.SINGLE_QUOTE_RE.pattern, "'"),
        _build_regex_normalizer(ftfy.chardata.DOUBLE_QUOTE_RE.pattern, '"'),
        _build_regex_normalizer(f"[{control_characters}]", ""),
        normalizers.NFC(),
    ]


def _build_cleaning_normalizers(clean_fn: Any) -> list[Any]:
    """Reproduce a tokenizer's `clean_fn`, whose steps are detected by calling it on probe strings."""
    steps = _build_ftfy_normalizers() if clean_fn("&amp;") != "&amp;" else []
    if clean_fn("a_b") == "a b":
        steps.append(normalizers.Replace("_", " "))
    if clean_fn("a!") == "a":
        steps.append(_build_regex_normalizer(PUNCTUATION_PATTERN, ""))
    if clean_fn("A") == "a":
        steps += _build_lowercase_normalizers()
    if clean_fn("a  b") == "a b":
        steps += [_build_regex_normalizer(r"\s+", " "), normalizers.Strip()]
    return steps


def _build_lowercase_normalizers() -> list[Any]:
    """Reproduce `str.lower`, which maps a word-final Σ to ς."""
    return [_build_regex_normalizer(r"(?<=[\p{Lu}\p{Ll}])Σ(?![\p{Lu}\p{Ll}])", "ς"), normalizers.Lowercase()]


def _build_regex_normalizer(pattern: str, content: str) -> Any:
    return normalizers.Replace(Regex(pattern), content)
