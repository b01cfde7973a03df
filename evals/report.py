"""`write_report`: the HTML report of the ledgers, with thumbnails from the banks that are available."""

import io
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

from loopclip.bank.query import connect_to_bank
from loopclip.bank.store.manifest import is_bank_directory
from loopclip.bank.store.reader import Bank, open_bank
from loopclip.ledgers.query import RunFilter, find_ledger_files
from loopclip.runtime.config import ensure_list
from loopclip.runtime.console import log_info
from loopclip.runtime.errors import UserError
from loopclip.runtime.sql import Row
from loopclip.runtime.workspace import PathLike, Workspace

THUMBNAIL_SIZE = 128  # pixels
ROWS_BY_KEY_QUERY = "SELECT key, row FROM samples WHERE key IN (SELECT unnest(?))"


def write_report(
    *,
    out: PathLike | None = None,
    runs: Sequence[PathLike] | PathLike = (),
    bank: PathLike | None = None,
    where: str | None = None,
    figures: PathLike | None = None,
    images: bool = True,
    force: bool = False,
    ledgers: PathLike | None = None,
    home: PathLike | None = None,
) -> Path:
    """Write one HTML page to `out` (default: report.html in the workspace), and return its path.

    `runs` (names, with * and ?), `bank` and `where` (an SQL condition on ledger rows) select the runs. `figures` is a
    directory that also receives each chart as SVG. `images` shows the images on which student and teacher differ most.
    `force` replaces files that this function did not write.
    """
    workspace = Workspace(home)
    run_patterns = ensure_list(runs if isinstance(runs, Sequence) else [runs])
    bank_directory = Path(bank).resolve() if bank is not None and is_bank_directory(Path(bank)) else None
    run_filter = RunFilter(
        runs=[Path(pattern).name for pattern in run_patterns],
        bank=None if bank is None else (bank_directory or Path(bank)).name,
        where=where,
    )
    from loopclip.ledgers.report import write_report_page  # lazily: `distill` imports this module, but not matplotlib

    return write_report_page(
        output_path=workspace.directory / "report.html" if out is None else Path(out),
        ledger_paths=find_ledger_files(ledgers, home),
        selection=run_filter,
        thumbnail_loader=partial(_load_thumbnails, bank_directory, workspace) if images else None,
        figures_directory=figures,
        force=force,
    )


def _load_thumbnails(bank_directory: Path | None, workspace: Workspace, run: Row, keys: list[str]) -> dict[str, bytes]:
    """Return a JPEG for each of `keys`, from the bank revision that `run` was scored on.

    The result is empty if that revision is unavailable, and the page then lists only the keys.
    """
    try:
        directory = bank_directory or workspace.get_bank_directory(run["bank"])
        bank = open_bank(directory, revision=run["bank_revision"]) if is_bank_directory(directory) else None
        if bank is None or bank.content_hash != run["bank_identity"]:
            return {}
        with connect_to_bank(bank, ROWS_BY_KEY_QUERY) as connection:
            key_to_row = dict(connection.execute(ROWS_BY_KEY_QUERY, [keys]).fetchall())
        return {key: _encode_thumbnail(bank, row) for key, row in key_to_row.items()}
    except UserError as error:
        log_info(f"The report has no images from the bank {run['bank']}. {error}")
        return {}


def _encode_thumbnail(bank: Bank, row: int) -> bytes:
    return encode_thumbnail(bank.decode_image(bank.read_encoded_images(np.array([row]))[0]))


def encode_thumbnail(image: Image.Image) -> bytes:
    """Shrink `image` in place, and return it as a JPEG."""
    image.thumbnail((THUMBNAIL_SIZE, THUMBNAIL_SIZE))
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=80)
    return buffer.getvalue()
