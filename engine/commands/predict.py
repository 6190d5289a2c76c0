"""Predict images, slides or a table's rows.

  patchjet predict --workdir=RUN --data=PATH --output=F.csv [--format=kaggle]

Large images are scored in tiles. Their tile scores, heat maps and GeoJSON go to F_tiles/.
"""

from pathlib import Path
from types import SimpleNamespace
from typing import Any

from engine.commands import flags
from engine.commands.flags import Option
from engine.errors import UserError, some

OPTIONS = [
    flags.WORKDIR,
    Option("data", None, "An image, slide, folder, zip, table, HDF5 file, shards or tfds:NAME."),
    Option("output", "", "The CSV to write; standard output if empty."),
    Option(
        "format",
        "table",
        "kaggle_labels has classes for probabilities.",
        ("table", "kaggle", "kaggle_labels"),
    ),
    Option("gallery", "", "An HTML page to write, with pictures of the predictions."),
    flags.MODEL_FILE,
]
SETTINGS = [*flags.MODEL_SETTINGS, "id_column"]


def run(options: SimpleNamespace, settings: dict[str, Any]) -> None:
    from engine import storage
    from engine.commands.terminal import Terminal, printable
    from engine.evaluation import predictions
    from engine.workflows import publish
    from engine.workflows.model import load

    output = Path(options.output)
    if options.output:
        flags.output_file(options.output, ".csv")
        kept = [Path(options.data), *Path(options.workdir).glob("*.csv")]
        own = (
            "split.csv",
            "history.csv",
            "predictions.csv",
            "results.csv",
            "runs.csv",
            kept[0].name,
        )
        if output.name in own and output.resolve() in map(Path.resolve, kept):
            raise UserError(f"--output={output} would replace the data or a file of the run.")
    page = options.gallery and flags.output_file(options.gallery, ".html")
    model = load(options.workdir, options.config, **settings)
    maps = output.with_name(f"{output.stem}_tiles") if options.output else None
    with Terminal() as terminal:
        table = model.predict(options.data, terminal, maps, submission=options.format != "table")
        if "problem" in table:
            failed = table[table["problem"] != ""]
            causes = some(failed["id"] + ": " + failed["problem"], 2)
            terminal.say(f"No prediction for {len(failed):,} of {len(table):,}. {causes}.")
        written = table
        if options.format != "table":
            written = predictions.kaggle(table, model.decision, options.format == "kaggle_labels")
        if options.output:
            storage.write_csv(output, written)
            terminal.say(f"Wrote {len(written):,} rows to {output}.")
        else:
            print(printable(storage.as_text(written).to_csv(index=False)), end="")
        if page:
            config = model.config.replace(data=options.data)
            publish.gallery(page, table, model.decision, config, bool(model.features))
