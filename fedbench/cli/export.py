"""`fedbench export RUN --client K --out FILE.onnx`."""

from fedbench.arguments import Parser
from fedbench.cli.predict import ChoiceOptions, open_run
from fedbench.config import AbsolutePath, option
from fedbench.errors import InputError
from fedbench.serving.onnx import export_onnx


class ExportOptions(ChoiceOptions):
    """Where it goes."""

    out: AbsolutePath = option(..., "the .onnx file to write")


def main(argv: list[str]) -> None:
    """Write one client's predictor as ONNX."""
    parser = Parser("fedbench export", "Write one client's predictor as ONNX.")
    parser.add_argument("run", metavar="RUN", help="a run folder, or its *_deployment.pt")
    parser.add_options(ExportOptions.model_fields)
    parsed = parser.read(argv)
    options = ExportOptions.parse(dict(parsed.pairs))
    if options.out.suffix.lower() != ".onnx":  # So that a slip cannot overwrite a run's files.
        raise InputError(f"--out {options.out} must end in .onnx")
    try:
        export_onnx(open_run(parsed, options), options.client, options.view, options.out)
    except OSError as error:
        raise InputError(f"cannot write --out: {error}") from None
    print(f"Wrote {options.out}, checked with onnxruntime.")
