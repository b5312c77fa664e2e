"""The process that does one task of one job: `python -m service.jobs.worker TASK FOLDER`."""

import os
import sys
import threading
import traceback
import zipfile
from contextlib import chdir, suppress
from pathlib import Path

import eaves
from service.arrays import ZIP_FAULTS, read_arrays
from service.jobs.folder import ARRAY_OPTIONS, BUNDLE, ONNX, REPORT, STABLEHLO, JobFolder
from service.jobs.unpack import check_size, is_zip, unpack_model
from service.problems import Problem, ProblemError


def optimize(folder: JobFolder) -> None:
    def announce(stage: str) -> None:
        folder.stage.write_text(stage, encoding="utf-8")

    order = folder.read_order()
    options = dict(order.options)
    # Relative paths keep the server's folders out of the messages that the client gets.
    with chdir(folder.work):
        for option in ARRAY_OPTIONS:
            if (path := Path(folder.arrays(option).name)).exists():
                with suppress(*ZIP_FAULTS), zipfile.ZipFile(path) as archive:
                    check_size(archive, path.name, order.max_unpacked)
                options[option] = read_arrays(path)
    model = folder.upload / order.model
    if is_zip(model):
        announce("unpack")
        archive_path, model = model, unpack_model(model, folder.work / "unpacked", order.max_unpacked)
        archive_path.unlink()
    with chdir(model.parent):
        result = eaves.optimize(Path(model.name), progress=announce, **options)
        announce("save")
        drafts = folder.work / "artifacts"
        drafts.mkdir()
        result.save(drafts / (ONNX if result.report.target == "onnx" else BUNDLE))
    (drafts / REPORT).write_text(result.report.model_dump_json(indent=2) + "\n", encoding="utf-8")
    drafts.rename(folder.artifacts)


def stablehlo(folder: JobFolder) -> None:
    eaves.export_stablehlo(folder.artifacts / BUNDLE, folder.artifacts / STABLEHLO)


def _exit_with_server() -> None:
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


def main(task: str, path: str) -> int:
    threading.Thread(target=_exit_with_server, daemon=True).start()
    folder = JobFolder(Path(path))
    try:
        {"optimize": optimize, "stablehlo": stablehlo}[task](folder)
    except Exception as error:
        problem = error.problem if isinstance(error, ProblemError) else Problem.from_error(error)
        if problem.status >= 500:
            traceback.print_exc()
        detail = problem.detail
        for private in (folder.upload, folder.work / "unpacked", folder.path):
            detail = detail.replace(str(private.resolve()), ".")
        folder.problem.write_text(problem.model_copy(update={"detail": detail}).model_dump_json(), encoding="utf-8")
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
