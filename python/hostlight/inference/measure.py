"""`hostlight.measure`: posteriors of host galaxy parameters from images."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from astropy.table import Table

from hostlight.execution.runner import run_job
from hostlight.inference.columns import DRAW_QUANTITIES, ColumnOptions
from hostlight.inference.devices import check_device
from hostlight.inference.distances import describe_cosmology
from hostlight.inference.flags import Flag
from hostlight.inference.job import MeasureJob
from hostlight.inference.models import ModelName, ModelSet
from hostlight.io.limits import validate_integer
from hostlight.io.sources import read_sources
from hostlight.io.tables.catalogues import validate_draws_format
from hostlight.kernels.precision import use_single_precision
from hostlight.results.columns import COLUMNS
from hostlight.results.images import decode_images
from hostlight.results.naming import build_image_names

_REVISION = "0.6.0"  # The last release that changed the results or their columns.
_SAMPLE_COUNT_RANGE = (10, 100_000)
_MAX_CHUNK_DRAWS = 2**24  # Bounds the memory that a chunk's draws of one quantity take.
_DRAW_COLUMNS = {
    f"{name}_draws": (COLUMNS[name][0], f"{COLUMNS[name][1]}: posterior draws")
    for name in DRAW_QUANTITIES
    if name in COLUMNS
} | {"prior_draws": (None, "The prior's density at each draw")}


@use_single_precision()
def measure(
    inputs: Any,
    output: Path | str | None = None,
    *,
    psf: Any = None,
    group_by: Any = None,
    model: ModelName | Sequence[ModelName] = "compact",
    hosts: Path | str | None = None,
    images: bool = False,
    samples: int = 1000,
    seed: int = 0,
    draws: bool = False,
    gampen_columns: bool = False,
    hubble: Any = 70.0,
    omega_matter: float = 0.3,
    workers: int = 1,
    scheduler: str | None = None,
    device: torch.device | str = "cpu",
    progress: bool = False,
    keep_rows: bool = True,
    **read_options: Any,
) -> Table:
    """Remove each galaxy's AGN and return posteriors for its host, one row for each input.

    An object that cannot be measured gets a row whose `status` holds the reason.

    Args:
        inputs: A catalogue, FITS files, directories, a table, or images in memory.
        output: A catalogue to write too; its suffix sets the format. A run with an output resumes
            where it stopped.
        psf: A PSF for all objects or one for each. Without one, the intervals are wider.
        group_by: A column name, or one value per row. Rows with equal values are up to 8 images of
            one source, which are measured together and have joint draws.
        model: A shipped model's name or a model file. Several files, or a directory of them, are a
            set from which each row's `z` selects one.
        hosts: An output directory for the AGN-subtracted images.
        images: Add a column `images` of `hostlight.results.images.ObjectImages`: each row's input,
            host and AGN images, with their WCS. It is left out of `output`.
        samples: Monte Carlo dropout passes, each of which gives one posterior draw.
        seed: Together with an object's pixels, it determines that object's draws.
        draws: Add columns that hold the draws, and the prior's density at each.
        gampen_columns: Add the summary columns that the code of Tian et al. (2025) writes.
        hubble, omega_matter: The flat cosmology for `re_kpc`, which rows with `z` get. `hubble`
            may be an astropy cosmology instead.
        workers: Processes to use on this machine.
        scheduler: The address of a Dask cluster to run on.
        device: "cpu", "cuda" or "cuda:N".
        progress: Show a progress bar.
        keep_rows: If False, the rows go only to `output`, and the table that is returned has none.
            The results then take no memory, however many rows there are.
        **read_options: `zero_point`, `pixel_scale`, `variance`, `mask`, `band`, `psf_error`,
            `psf_fwhm` and the other options of `hostlight.io.sources.read_sources`.
    """
    samples = validate_integer("samples", samples, *_SAMPLE_COUNT_RANGE)
    seed = validate_integer("seed", seed, 0, 2**63 - 1)
    cosmology_settings = describe_cosmology(hubble, omega_matter)
    if draws:
        validate_draws_format(output)
    device, models = check_device(device, is_local=not scheduler), ModelSet.read_cards(model)
    sources = read_sources(inputs, psf=psf, group_by=group_by, **read_options)

    cosmology = (hubble, omega_matter) if sources.has_field("z") else None
    options = ColumnOptions(
        cosmology, draws, gampen_columns, images, "source_index" in sources.columns
    )
    job = MeasureJob(models, samples, seed, device, options)
    settings: dict[str, Any] = {"model": models.format_identifiers(), "seed": seed}
    settings |= {"samples": samples, "draws": draws, "gampen_columns": gampen_columns}
    settings["device"] = device.type
    if all(card.is_joint for card in models.cards):
        settings["joint_model"] = True  # It selects the thresholds of `host_detected`.
    if cosmology:
        settings |= cosmology_settings
    if images:
        settings["images"] = True
    if hosts is not None:
        settings["hosts"] = job.host_directory = Path(hosts).expanduser().absolute()
        job.host_names = build_image_names(sources)
    return run_job(
        sources,
        job,
        output=output,
        settings=settings,
        flags=Flag,
        revision=_REVISION,
        workers=workers,
        scheduler=scheduler,
        progress=progress,
        keep_rows=keep_rows,
        chunk=min(job.chunk_size, _MAX_CHUNK_DRAWS // samples),
        read=job.read_chunk if device.type == "cuda" else None,
        products=None if hosts is None else job.get_host_paths,
        command="measure",
        columns=_DRAW_COLUMNS,
        decoders={"images": decode_images} if images else None,
    )
