"""`partseal phi`: the model of the detector that finds patient identifiers."""

import json
import logging

import typer

from partseal.cli.options import JsonOption

app = typer.Typer(no_args_is_help=True, help="Set up the detector that finds patient identifiers.")


@app.command()
def fetch(as_json: JsonOption = False) -> None:
    """Download the model (440 MB) and prepare it, in $PARTSEAL_PHI_MODEL or else ~/.cache/partseal/phi."""
    from partseal.content.phi import fetching, model

    logging.disable(logging.WARNING)  # the quantiser gives advice that is not for users
    try:
        fetching.fetch(model.folder())
    finally:
        logging.disable(logging.NOTSET)
    folder = str(model.folder())
    typer.echo(json.dumps({"folder": folder}) if as_json else f"The phi detector's model is in {folder}")
