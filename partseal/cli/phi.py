"""`partseal phi`: the model of the detector that finds patient identifiers."""

import logging

import typer

app = typer.Typer(no_args_is_help=True, help="Set up the detector that finds patient identifiers.")


@app.command()
def fetch() -> None:
    """Download the model (440 MB) and prepare it, in $PARTSEAL_PHI_MODEL or else ~/.cache/partseal/phi."""
    from partseal.content.phi import fetching, model

    logging.disable(logging.WARNING)  # the quantiser gives advice that is not for users
    try:
        fetching.fetch(model.folder())
    finally:
        logging.disable(logging.NOTSET)
    typer.echo(f"The phi detector's model is in {model.folder()}")
