"""Predict images, slides or a table's rows.

  patchjet predict --workdir=RUN --data=PATH --output=F.csv [--format=kaggle]

Large images are scored in tiles. Their tile scores, heat maps and GeoJSON go to F_tiles/.
"""

import re
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from engine.commands import flags
from engine.commands.flags import Option
from engine.commands.terminal import Terminal, printable
from engine.errors import UserError, some

_FORMATS = ("table", "kaggle", "kaggle_labels")
OPTIONS = [
    flags.WORKDIR,
    Option("data", None, "An image, slide, folder, zip, table, HDF5, .npz, shards or tfds:NAME."),
    Option("output", "", "The CSV to write; standard output if empty."),
    Option("format", "table", "kaggle_labels has classes for probabilities.", _FORMATS),
    Option("gallery", "", "An HTML page to write, with pictures of the predictions."),
    flags.THRESHOLD,
    flags.MODEL_FILE,
]
SETTINGS = [*flags.MODEL_SETTINGS, "id_column"]
# How this command's own files begin. A Kaggle file of classes looks just like a table of labels.
_COLUMN = r'p_[^,\n]*|"p_([^"]|"")*"|unfamiliar|positive_share|largest_region\w*|problem'
_TABLE = rf"id,prediction(,({_COLUMN}))+\r?\n"
_SCORES = r"id,label\r?\n(.*,[\d.e-]+\r?\n)*?.*,(0\.\d*[1-9]|[\d.]+e-)"
_ANY_KAGGLE = r"id,label\r?\n"


def run(options: SimpleNamespace, settings: dict[str, Any], terminal: Terminal) -> None:
    from engine import storage
    from engine.data.pixels.slides import NO_TISSUE
    from engine.evaluation import predictions
    from engine.runs import outputs
    from engine.workflows.predict import load

    output, kaggle = Path(options.output), options.format != "table"
    if options.output:
        flags.output_file(options.output, ".csv", f"{_TABLE}|{_ANY_KAGGLE if kaggle else _SCORES}")
        if output.exists() and output.resolve() == Path(options.data).resolve():
            raise UserError(f"--output={output} would replace the data.")
    page = options.gallery and flags.output_file(options.gallery, ".html")
    model = load(options.workdir, options.config, options.threshold, **settings)
    maps = output.with_name(f"{output.stem}_tiles") if options.output else None
    table = written = model.predict(options.data, terminal, maps, submission=kaggle)
    if kaggle:
        written = predictions.kaggle(table, model.decision, options.format == "kaggle_labels")
    text = storage.as_text(written).to_csv(index=False)
    if options.output:
        if not re.search(r"(?i)submi|pred", output.name):
            outputs.require_replaceable(output, f"{_TABLE}|{_SCORES}", text)
        storage.write_text(output, text)
        terminal.say(f"Wrote {len(written):,} rows to {output}.")
    else:
        print(printable(text), end="")
    if "problem" in table:
        failed = table[table["problem"] != ""]
        causes = some(failed["id"] + ": " + failed["problem"], 2)
        message = f"No prediction for {len(failed):,} of {len(table):,}. {causes}."
        if not table["problem"].isin(["", NO_TISSUE]).any():
            raise UserError(message)
        terminal.say(message)
    if page:
        from engine.reports import documents

        gallery = (inputs := model.inputs(options.data)).gallery(inputs.find())
        documents.of_predictions(page, Path(options.data).name, table, gallery)
