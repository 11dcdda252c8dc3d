"""`hostlight.fit`: fit surface brightness profiles to cutouts."""

from collections.abc import Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hostlight.errors import InputError
from hostlight.io.galfit import is_feedme

if TYPE_CHECKING:
    from astropy.table import Table

Assignments = Mapping[str, Any] | Sequence[str] | str | None


def fit(
    inputs: Any,
    output: Path | str | None = None,
    *,
    psf: Any = None,
    model: str | None = None,
    agn: bool = False,
    offset_agn: bool = False,
    second_agn: bool = False,
    recipe: str = "default",
    start: str = "moments",
    group_by: Any = None,
    fix: Assignments = None,
    bound: Assignments = None,
    initial: Assignments = None,
    vary: Assignments = None,
    draws: bool = False,
    images: Path | str | bool | None = None,
    hosts: Path | str | None = None,
    hubble: Any = 70.0,
    omega_matter: float = 0.3,
    feedme: bool = False,
    workers: int = 1,
    scheduler: str | None = None,
    progress: bool = False,
    keep_rows: bool = True,
    **read_options: Any,
) -> "Table":
    """Fit each galaxy's light profile, and return one row for each input.

    An object that cannot be fitted gets a row with the error message in `status`.

    Args:
        inputs: A catalogue, FITS files, directories, a table, or images in memory.
        output: A catalogue to write too; its suffix sets the format. A run with an output resumes
            after an interruption.
        psf: A PSF for all objects or one for each, unless the catalogue or the files have them.
        model: "sersic", the default unless the recipe has its own, or "bulge-disc".
        agn: Add a point source.
        offset_agn: Add a point source that need not be at the host's centre.
        second_agn: Add two point sources, the second with a position of its own.
        recipe: "default", or the strategy of a paper: "tian2025" or "stark2018".
        start: Take starting values from the image's "moments" or the "network"'s posterior.
        group_by: A column's name, or one value per row. Rows with equal values are the bands of
            one source, which share a position and a shape.
        fix: Parameters to hold, such as `{"n": 1}` or `"n=1"`. A value is a number, the name of a
            column, or one number per row; a row with a missing value is fitted as usual.
        bound: A (low, high) pair of such values for each parameter. None keeps the usual limit.
        initial: Starting values, given as those of `fix` are.
        vary: For a shape parameter, the degree of its polynomial in wavelength, or "free".
        draws: Add columns of draws, which are joint among a source's bands.
        images: A directory for each object's data, model and residual. True instead adds a column
            `images` of `hostlight.results.images.ObjectImages`, which is left out of `output`.
        hosts: A directory for each object's data minus its fitted point source.
        hubble, omega_matter: The flat cosmology for `re_kpc`. `hubble` may be an astropy cosmology.
        feedme: The inputs are GALFIT feedmes, as any .feedme or galfit.NN file is. Each is run as
            GALFIT would run it, and the table has a row for each component.
        workers: Processes to use on this machine.
        scheduler: The address of a Dask cluster to run on.
        progress: Show a progress bar.
        keep_rows: If False, a catalogue's rows go only to `output`, and the table that is returned
            has none. The results then take no memory, however many rows there are.
        **read_options: `zero_point`, `pixel_scale`, `variance`, `mask`, `band` and the other
            options of `hostlight.io.sources.read_sources`.
    """
    assignments = {"fix": fix, "bound": bound, "initial": initial, "vary": vary}
    # A feedme's start-up time excludes the imports that a catalogue needs.
    if not isinstance(inputs, str | Path | list | tuple):
        from hostlight.io.sources.arrays import convert_to_list

        inputs = convert_to_list(inputs)
    paths = list(inputs) if isinstance(inputs, list | tuple) else [inputs]
    if feedme or any(isinstance(path, str | PathLike) and is_feedme(path) for path in paths):
        other_options = (
            psf,
            model,
            images or None,
            hosts,
            scheduler,
            group_by,
            *read_options.values(),
        )
        has_defaults = (recipe, start, workers) == ("default", "moments", 1)
        has_defaults &= not any((agn, offset_agn, second_agn, draws, *assignments.values()))
        if not has_defaults or any(option is not None for option in other_options):
            raise InputError("A feedme defines the whole fit, so the only valid option is output.")
        from hostlight.fitting.feedme import run_feedmes

        return run_feedmes(paths, output)
    from hostlight.execution.runner import run_job
    from hostlight.fitting.columns import COLUMN_DESCRIPTIONS
    from hostlight.fitting.controls import build_controls, parse_assignments
    from hostlight.fitting.flags import Flag
    from hostlight.fitting.job import CHUNK_SIZE, FitJob
    from hostlight.fitting.recipes import choose_recipe
    from hostlight.inference.distances import describe_cosmology
    from hostlight.io.sources import read_sources
    from hostlight.io.tables.catalogues import validate_draws_format
    from hostlight.results.images import decode_images
    from hostlight.results.naming import build_image_names

    if start not in ("moments", "network"):
        raise InputError(f"start is {start!r}. Expected moments or network. See also --initial.")
    if draws:
        validate_draws_format(output)
    options = {name: parse_assignments(name, value) for name, value in assignments.items()}
    names = {name for assigned in options.values() for name in assigned}
    offset_agn = offset_agn or (agn and not names.isdisjoint(("agn_x", "agn_y")))
    fit_recipe = choose_recipe(recipe, model, agn, offset_agn, second_agn)
    sources = read_sources(inputs, psf=psf, group_by=group_by, **read_options)
    if options["vary"] and "source_index" not in sources.columns:
        raise InputError("--vary needs the bands of each source. Give --group-by.")
    controls = build_controls(options, fit_recipe.layout, sources.table)
    job = FitJob(fit_recipe, controls, from_network=start == "network", draws=draws)
    settings: dict[str, Any] = {"model": fit_recipe.model, "agn": fit_recipe.agn}
    settings |= {"recipe": recipe, "start": start, **controls.describe_settings()}
    cosmology = describe_cosmology(hubble, omega_matter)
    job.cosmology, job.returns_images = (
        (cosmology["hubble"], cosmology["omega_matter"]),
        images is True,
    )
    settings |= cosmology
    switches = {
        "images": images is True,
        "offset_agn": offset_agn,
        "second_agn": second_agn,
        "draws": draws,
    }
    settings |= {name: True for name, is_set in switches.items() if is_set}
    for option, column, path in (("images", "fit_image", images), ("hosts", "host_image", hosts)):
        if path is not None and not isinstance(path, bool):
            job.directories[column] = settings[option] = Path(path).expanduser().absolute()
    if len({directory.resolve() for directory in job.directories.values()}) < len(job.directories):
        raise InputError("images and hosts would have the same file names. Use two directories.")
    if job.directories:
        job.image_names = build_image_names(sources)
    return run_job(
        sources,
        job,
        output=output,
        settings=settings,
        flags=Flag,
        revision="0.6.0",
        chunk=CHUNK_SIZE,
        workers=workers,
        scheduler=scheduler,
        progress=progress,
        keep_rows=keep_rows,
        products=job.get_image_paths if job.directories else None,
        command="fit",
        columns=COLUMN_DESCRIPTIONS,
        decoders={"images": decode_images} if images is True else None,
    )
