"""`hostlight derive-properties`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import hostlight
from hostlight.cli import options


def run_command(
    hosts: Annotated[Path, Argument(help="A catalogue from `measure`, `fit` or elsewhere.")],
    output: options.Output,
    group_by: options.GroupBy = None,
    survey: Annotated[
        str | None, Option(help="Whose filters the bands are: hsc, sdss, legacy, rubin, euclid...")
    ] = None,
    colours: Annotated[
        list[str] | None,
        Option("--colour", metavar="A-B", help="A further colour, such as g-i. May repeat."),
    ] = None,
    hubble: Annotated[
        float | None, Option(help="H0 in km/s/Mpc. By default the input's, else 70.")
    ] = None,
    omega_matter: Annotated[
        float | None, Option(help="Of a flat universe. By default the input's, else 0.3.")
    ] = None,
    quiet: options.Quiet = False,
) -> None:
    """Give each source's colours and, with z, its stellar mass and AGN luminosity."""
    colours = colours or []
    table = hostlight.derive_properties(**options.build_arguments(locals()))
    table["object_id"] = (
        table[table.meta["group_by"]] if table.meta["group_by"] else range(len(table))
    )
    options.report_run(table, output, quiet, verb="Derived the properties of")
