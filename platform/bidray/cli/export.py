from typing import Annotated, Any

import typer

from bidray.cli.common import Json, emit, settings


def register(app: typer.Typer) -> None:
    @app.command()
    def export(
        path: Annotated[str, typer.Argument(help="A dataset; for onnx, a run, sweep or policy.", metavar="PATH")],
        format: Annotated[str, typer.Option(help="auctionnet, minari or onnx.", metavar="NAME")],
        out: Annotated[str, typer.Option(help="A new folder, or a single .csv or .onnx file.", metavar="PATH")],
        limits: Annotated[
            list[str] | None,
            typer.Argument(
                help="For onnx: min_multiple, max_multiple, max_step, smoothing, window.", metavar="[KEY=VALUE]..."
            ),
        ] = None,
        as_json: Json = False,
    ) -> None:
        """Write a dataset or a policy in another tool's format."""
        from bidray import exporting

        emit(lambda: exporting.export(path, format, out, settings(None, limits)), _show, as_json)


def _show(result: dict[str, Any]) -> None:
    from bidray import console

    for file in result["files"]:
        console.say(f"Wrote {file['path']}" + (f" ({file['rows']:,} rows)" if "rows" in file else ""))
    if result["format"] == "minari":
        console.say(f"{result['dataset_id']} has {result['episodes']:,} episodes and {result['steps']:,} steps")
    if result["format"] == "onnx":
        console.say(f"ONNX Runtime matches load_policy to a share of {result['difference']:.1g} over whole days")
