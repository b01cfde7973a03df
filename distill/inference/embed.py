"""`embed`: write the embeddings of images or texts to a Parquet file."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import pyarrow as pa

from loopclip.bank.sources import SourceOptions
from loopclip.bank.sources.filesystem import read_nonempty_lines, to_absolute_path
from loopclip.bank.sources.records import to_valid_utf8
from loopclip.bank.store.tables import to_vector_column
from loopclip.distill.inference.ingestion import IngestionRequest, ingest_images
from loopclip.distill.inference.models import InferenceModel, load_inference_model
from loopclip.distill.inference.output_table import ROW_GROUP_SIZE, build_schema, write_row_groups
from loopclip.runtime.console import Progress
from loopclip.runtime.device import create_device_context
from loopclip.runtime.errors import UserError
from loopclip.runtime.output_files import check_output_path, write_output_file
from loopclip.runtime.parallel import iterate_batches
from loopclip.runtime.workspace import PathLike

TEXT_BATCH_SIZE = 1024


def embed(
    model: PathLike,
    data: PathLike | None = None,
    *,
    text: str | Sequence[str] = (),
    texts: PathLike | None = None,
    out: PathLike = "embeddings.parquet",
    append: bool = False,
    prune: bool = False,
    id_column: str | None = None,
    force: bool = False,
    options: SourceOptions | None = None,
    bank: PathLike | None = None,
    job: str | None = None,
    batch_size: int | None = None,
    device: str = "auto",
    devices: int | None = None,
    precision: str = "auto",
    home: PathLike | None = None,
) -> Path | None:
    """Write a Parquet file `out` with a `key` and an L2-normalized `embedding` for each input, and return its path.

    The inputs are either the images of `data`, or the strings `text` and the lines of the file `texts`. For images, a
    repeated call resumes, and the rows carry the source's `id_column`. `append` keeps the rows of `out` and embeds only
    new or changed images, and `prune` then deletes the rows that `data` no longer has. With `job`, as in "3/16", the
    result is None until the last job ends.
    """
    output_path = Path(out).expanduser()
    sentences = [text] if isinstance(text, str) else list(text)
    if texts is not None:
        sentences += read_nonempty_lines(to_absolute_path(texts))
    if (data is None) == (not sentences):
        raise UserError("Give either images, or texts: --text SENTENCE, or --texts FILE with one on each line.")
    if output_path.suffix != ".parquet":
        raise UserError(f"--out {output_path} must end in .parquet.")
    if prune and not append:
        raise UserError("--prune deletes rows that --append would keep. Give both, or neither.")
    if not (append and output_path.is_file()):  # appending checks the file's columns instead, and keeps its rows
        check_output_path(output_path, "embed", force)
    if data is not None:
        request = IngestionRequest(
            model=model,
            data=data,
            output_path=output_path,
            append=append,
            prune=prune,
            id_column=id_column,
            force=force,
            options=options or SourceOptions(),
            bank=bank,
            job=job,
            batch_size=batch_size,
            precision=precision,
            home=home,
        )
        return ingest_images(request, device=device, devices=devices)
    if append or any(value is not None for value in (id_column, job, batch_size, devices)):
        raise UserError(
            "--append, --id-column, --job, --batch-size and --devices apply only to images. Leave them out."
        )
    loaded = load_inference_model(model, ["text"], create_device_context(device, precision), bank, home)
    with write_output_file(output_path, "embed", force) as temporary_path:
        schema = build_schema(loaded.name, loaded.embed_dim, fields={}, metadata={})
        write_row_groups(temporary_path, schema, _iterate_text_row_groups(loaded, sentences))
    return output_path


def _iterate_text_row_groups(model: InferenceModel, sentences: list[str]) -> Iterator[list[pa.Array]]:
    with Progress("embedding", len(sentences), "texts") as progress:
        for keys in iterate_batches(map(to_valid_utf8, sentences), ROW_GROUP_SIZE):
            embeddings = []
            for batch in iterate_batches(keys, TEXT_BATCH_SIZE):
                embeddings.append(to_vector_column(model.embedder.embed_texts(batch).numpy()))
                progress.advance(len(batch))
            yield [pa.array(keys), pa.concat_arrays(embeddings)]
