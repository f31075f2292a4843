"""The table, figure and page section for synthesized textures."""

from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from surroundlab.data.results import Results, as_result_list, settings_of
from surroundlab.report import style
from surroundlab.report.page import Panel, Section, Table, format_number

_MAX_DRAWN_SOURCES, _MAX_DRAWN_SAMPLES = 15, 3


def textures_table(families: Results) -> pd.DataFrame:
    """Tabulate each sample's loss, and its error in each family of statistics.

    Parameters
    ----------
    families
        Results of `synthesize_textures`.

    Returns
    -------
    pandas.DataFrame
        ``source``, ``sample``, ``loss``, ``converged``, how its noise was matched, and ``error_*``.
    """
    families = as_result_list(families, "textures")
    names = [Path(family.attrs["source"]).name for family in families]
    if len(set(names)) < len(names):
        names = [family.attrs["source"] for family in families]
    tables = {
        name: family[["loss", "converged", "contrast_scale", "noise_trimmed"]]
        .to_dataframe()
        .join(family["error"].to_pandas().add_prefix("error_"))
        for name, family in zip(names, families, strict=True)
    }
    return pd.concat(tables, names=["source"]).reset_index()


def textures_figure(families: Results) -> Figure:
    """Show each source, its first samples, and the first sample's matched noise.

    Parameters
    ----------
    families
        Results of `synthesize_textures`.

    Returns
    -------
    matplotlib.figure.Figure
        A row for each source.
    """
    families = as_result_list(families, "textures")
    count = min(families[0].sizes["sample"], _MAX_DRAWN_SAMPLES)
    figure, axes = style.make_panels(len(families), count + 2, size=(2.15, 2.3))
    for row, family in zip(axes, families, strict=True):
        source_name = style.format_label(Path(family.attrs["source"]).name, 24)
        style.show_image(row[0], family["original"].values, source_name)
        for sample in range(count):
            title = f"loss {float(family['loss'][sample]):.2g}"
            title += "" if family["converged"][sample] else ", not converged"
            style.show_image(row[1 + sample], family["texture"].values[sample], title)
        style.show_image(row[-1], family["noise"].values[0], "matched noise")
    return figure


def textures_section(families: Results) -> Section:
    """Return the page section for the results of `synthesize_textures`.

    Parameters
    ----------
    families
        Results of `synthesize_textures`.

    Returns
    -------
    Section
        The samples and their losses, for `write_report`.
    """
    families = as_result_list(families, "textures")
    table = textures_table(families)
    errors = table.filter(like="error_")
    summary = table.drop(columns=errors.columns).assign(
        largest_error=errors.fillna(np.inf).idxmax(axis=1).str.removeprefix("error_")
    )
    notes = []
    if unconverged_count := int((~table["converged"]).sum()):
        notes.append(
            f"{unconverged_count} of {len(table)} samples did not converge. Inspect them, or "
            "increase `steps`."
        )
    if scaled := list(table.loc[table["contrast_scale"] < 1, "source"].unique()):
        notes.append(
            f"No matched noise fits the range of a display for {', '.join(scaled)}. Both images of "
            "those pairs were scaled toward gray by contrast_scale; the loss is that before this "
            "step."
        )
    if trimmed := list(table.loc[table["noise_trimmed"] > 0.1, "source"].unique()):
        notes.append(
            f"Over a tenth of the noise for {', '.join(trimmed)} had to be trimmed into range, so "
            "it is not Gaussian. Lower such a source's contrast if that matters."
        )
    median, maximum = (format_number(float(x), 2) for x in table["loss"].agg(["median", "max"]))
    caption = f"The median loss over {len(table)} samples is {median}, and the largest {maximum}."
    if len(families) > _MAX_DRAWN_SOURCES:
        caption += f" The first {_MAX_DRAWN_SOURCES} of {len(families)} sources are drawn."
    return Section(
        "Textures",
        "Each sample has its source's Portilla-Simoncelli statistics. Its noise has the sample's "
        "amplitude spectrum, mean and variance, and random phases.",
        [
            Panel("textures", partial(textures_figure, families[:_MAX_DRAWN_SOURCES]), caption),
            Table("textures.csv has every error.", summary),
        ],
        settings_of(families[0]),
        notes,
    )
